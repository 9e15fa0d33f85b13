package deadletter

import (
	"crypto/rand"
	"errors"
	"net/url"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"time"
)

// A JournalFile is a new file for one discard or purge, which only its owner can read.
type JournalFile struct {
	file    *os.File
	written bool
}

// CreateJournal makes a journal in dir, named for the consumer and the time.
func (m *Manager) CreateJournal(dir string) (*JournalFile, error) {
	dir, err := filepath.Abs(dir)
	if err != nil {
		return nil, err
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	consumer := url.QueryEscape(strings.ReplaceAll(m.String(), "/", "."))
	name := consumer[:min(len(consumer), 160)] + time.Now().UTC().Format("-20060102T150405Z-") + rand.Text()[:6] + ".jsonl"
	file, err := os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	j := &JournalFile{file: file}
	if err := syncDir(dir); err != nil {
		return nil, errors.Join(err, j.Close())
	}
	return j, nil
}

// syncDir makes a new file's name survive a power cut. Windows has no such call.
func syncDir(name string) error {
	if runtime.GOOS == "windows" {
		return nil
	}
	dir, err := os.Open(name)
	if err != nil {
		return err
	}
	return errors.Join(dir.Sync(), dir.Close())
}

// Name returns the file's absolute path.
func (j *JournalFile) Name() string { return j.file.Name() }

func (j *JournalFile) Write(p []byte) (int, error) {
	j.written = true
	return j.file.Write(p)
}

// Sync waits until what was written is on disk.
func (j *JournalFile) Sync() error { return j.file.Sync() }

// Close closes the file, and deletes it if nothing was written.
func (j *JournalFile) Close() error {
	if err := j.file.Close(); err != nil || j.written {
		return err
	}
	return os.Remove(j.Name())
}
