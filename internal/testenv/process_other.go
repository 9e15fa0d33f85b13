//go:build !unix

package testenv

import "os/exec"

const sigTerminate, sigPause, sigResume = 0, 0, 0

func detach(*exec.Cmd) {}
