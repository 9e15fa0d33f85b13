package main

import (
	"bytes"
	"fmt"
	"iter"
	"math/rand/v2"
	"strconv"
	"time"
)

// A shape describes a backlog. Equal shapes give equal messages.
type shape struct {
	Messages, Bytes, Headers int
	// Keys are taken in rotation, or by Zipf's law if Skewed. On Service Bus they are sessions.
	Keys   int
	Skewed bool
	// Sources is how many queues or topics share the messages. Zero means one.
	Sources, Partitions int
	// RoundTrip is added by the Service Bus test server.
	RoundTrip time.Duration
}

// A message is what any broker's producer needs. Its id counts as one of a shape's headers.
type message struct {
	id, key string
	headers [][2]string
	body    []byte
}

// An order is a decoded body.
type order struct {
	N        int64  `json:"n"`
	SentAt   int64  `json:"at"`
	Customer string `json:"customer"`
	Note     string `json:"note"`
}

// The number and the time are at fixed places, so that reading them needs no decoder.
const (
	bodyStart   = `{"n":%10d,"at":%20d,"customer":"c-%d","note":"`
	numberPlace = 5
	timePlace   = 21
)

func field(body []byte, place, width int) int64 {
	n, _ := strconv.ParseInt(string(bytes.TrimSpace(body[place:place+width])), 10, 64)
	return n
}

func numberOf(body []byte) int64 { return field(body, numberPlace, 10) }

func sentAt(body []byte) time.Time { return time.Unix(0, field(body, timePlace, 20)) }

// messages yields n of them, each with the time at which it was made.
func (s shape) messages(n int) iter.Seq[message] {
	return func(yield func(message) bool) {
		random := rand.New(rand.NewPCG(1, 1))
		zipf := rand.NewZipf(random, 1.01, 10, uint64(max(s.Keys-1, 1)))
		padding := make([]byte, 2*s.Bytes)
		for i := range padding {
			padding[i] = 'a' + byte(random.IntN(26))
		}
		var headers [][2]string
		for i := 1; i < s.Headers; i++ {
			headers = append(headers, [2]string{fmt.Sprint("header-", i), fmt.Sprint("value-", i)})
		}

		for i := range n {
			m := message{id: "order-" + strconv.Itoa(i), headers: headers}
			if s.Skewed {
				m.key = fmt.Sprint("key-", zipf.Uint64())
			} else if s.Keys > 0 {
				m.key = "key-" + strconv.Itoa(i%s.Keys)
			}
			m.body = fmt.Appendf(make([]byte, 0, s.Bytes), bodyStart, i, time.Now().UnixNano(), i%1000)
			m.body = append(m.body, padding[i%s.Bytes:][:max(s.Bytes-len(m.body)-2, 0)]...)
			if m.body = append(m.body, `"}`...); !yield(m) {
				return
			}
		}
	}
}

// chunks groups messages, as a producer would for one round trip.
func (s shape) chunks(messages iter.Seq[message]) iter.Seq[[]message] {
	return func(yield func([]message) bool) {
		size := min(max((4<<20)/s.Bytes, 1), 1000)
		var chunk []message
		for m := range messages {
			if chunk = append(chunk, m); len(chunk) == size {
				if !yield(chunk) {
					return
				}
				chunk = nil
			}
		}
		if len(chunk) > 0 {
			yield(chunk)
		}
	}
}
