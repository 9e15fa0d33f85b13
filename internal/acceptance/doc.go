// Package acceptance holds the tests that use Settle whole, as a team would: the
// examples on real servers, one binary on every broker, a module outside the checkout,
// traces, and a real Prometheus.
package acceptance
