package main

import (
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// A waiter makes handlers wait on a file descriptor, as they would for a reply from the
// network. Go wakes those on time, but looks at its own timers only once a millisecond
// when idle, so time.Sleep overshoots.
type waiter struct{ idle chan kernelTimer }

type kernelTimer struct {
	fd   int
	file *os.File
}

func newWaiter(inFlight int) waiter { return waiter{make(chan kernelTimer, inFlight)} }

// wait takes d at least.
func (w waiter) wait(d time.Duration) (err error) {
	var t kernelTimer
	select {
	case t = <-w.idle:
	default:
		if t.fd, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC); err != nil {
			return err
		}
		t.file = os.NewFile(uintptr(t.fd), "timer")
	}
	if err := unix.TimerfdSettime(t.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(d.Nanoseconds())}, nil); err != nil {
		return err
	}
	var expirations [8]byte
	if _, err := t.file.Read(expirations[:]); err != nil {
		return err
	}
	select {
	case w.idle <- t:
		return nil
	default:
		return t.file.Close()
	}
}
