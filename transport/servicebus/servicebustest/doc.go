// Package servicebustest runs an Azure Service Bus namespace in memory, for tests.
//
// A [Server] listens on one loopback port. There it speaks AMQP 1.0, AMQP over
// WebSockets and the HTTP admin API, each with or without TLS, so Microsoft's SDKs
// connect to it unmodified, from this process or another. It needs no testing.T.
//
// It follows Microsoft's documentation for locks, delivery counts, dead letters, TTL,
// scheduling, deferral, duplicate detection, sessions, filters, forwarding, rights and
// limits, and refuses requests for what it does not model. It has not been compared
// with Azure itself.
//
// A test can add latency, skew the clock, expire locks, take the server down and
// script a [Fault] for any operation.
//
// Entities are named by path, in any case: "orders", "events/Subscriptions/billing",
// "orders/$DeadLetterQueue", "orders/$Transfer/$DeadLetterQueue".
package servicebustest
