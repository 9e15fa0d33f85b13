module github.com/settle/settle

go 1.26.0

require github.com/cenkalti/backoff/v4 v4.3.0

require (
	github.com/google/go-cmp v0.6.0
	github.com/yuin/goldmark v1.8.8
	golang.org/x/text v0.45.0
	golang.org/x/time v0.16.0
	golang.org/x/tools v0.54.0
	pgregory.net/rapid v1.3.0
)

require (
	golang.org/x/mod v0.44.0 // indirect
	golang.org/x/sync v0.25.0 // indirect
)
