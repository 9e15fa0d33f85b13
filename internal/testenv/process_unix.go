//go:build unix

package testenv

import (
	"os/exec"
	"syscall"
)

const sigTerminate, sigPause, sigResume = syscall.SIGTERM, syscall.SIGSTOP, syscall.SIGCONT

// detach keeps the terminal's Ctrl-C from reaching cmd.
func detach(cmd *exec.Cmd) { cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true} }
