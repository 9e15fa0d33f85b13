package kafka

import "time"

// SetLongTransaction shortens how long a transaction may stay open before health says so.
func (t *Transport) SetLongTransaction(d time.Duration) { t.longTransaction = d }
