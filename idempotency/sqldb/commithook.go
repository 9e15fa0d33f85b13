package sqldb

import "reflect"

// refuseCommits turns SQLite's commit hook on or off. After a rollback SQLite commits
// each statement by itself, so a handler that wrote on would leave effects with no
// record, and no statement can prevent that.
func (t *transaction) refuseCommits(refuse bool) {
	if t.hooked == refuse {
		return
	}
	t.hooked = refuse
	_ = t.conn.Raw(func(conn any) error { // it fails only on a connection that is closed
		setCommitHook(conn, refuse)
		return nil
	})
}

// setCommitHook does nothing if the driver has no hook. Each driver gives its callback
// another type, which this package cannot name without linking it.
func setCommitHook(conn any, refuse bool) {
	register := reflect.ValueOf(conn).MethodByName("RegisterCommitHook")
	if !register.IsValid() || register.Type().NumIn() != 1 {
		return
	}
	callback := register.Type().In(0)
	for _, refusal := range []any{func() int32 { return 1 }, func() int { return 1 }} {
		if hook := reflect.ValueOf(refusal); hook.CanConvert(callback) {
			if !refuse {
				hook = reflect.Zero(callback)
			}
			register.Call([]reflect.Value{hook.Convert(callback)})
			return
		}
	}
}
