// Package chaos has only tests. They run worker processes on real RabbitMQ, real
// Kafka and the Service Bus test server, with PostgreSQL as the store, inject
// faults, and then check the history against the promises.
//
// A seed fixes the messages and the faults, though not how processes interleave.
// These variables change a run:
//
//	SETTLE_CHAOS_SEED      the seed (default 1)
//	SETTLE_CHAOS_MESSAGES  messages for each broker (default 4,000)
//	SETTLE_CHAOS_FAULTS    faults for each broker (default: one of each kind)
//
// "make chaos" is the long run. With -artifacts, go test keeps the workers' logs.
package chaos
