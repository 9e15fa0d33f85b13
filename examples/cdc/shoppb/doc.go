// Package shoppb holds the rows of the shop's change topics.
package shoppb

//go:generate protoc --go_out=. --go_opt=paths=source_relative shop.proto
