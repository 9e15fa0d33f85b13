package transporttest

import "testing"

type test struct {
	name string
	run  func(*suite)
}

func tests() []test { return nil }

type suite struct {
	*testing.T
	Harness
}
