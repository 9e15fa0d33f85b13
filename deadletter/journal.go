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

// A Journal is a file for one discard or purge, for [DiscardOptions.Journal]. It is
// made at the first write, and only its owner can read it.
type Journal struct {
	dir, consumer string
	file          *os.File
}

// NewJournal returns a journal in dir, named for the consumer and the time.
func (m *Manager) NewJournal(dir string) *Journal {
	consumer := url.QueryEscape(strings.ReplaceAll(m.String(), "/", "."))
	return &Journal{dir: dir, consumer: consumer[:min(len(consumer), 160)]}
}

// Name returns the file's absolute path, or "" if nothing was written.
func (j *Journal) Name() string {
	if j.file == nil {
		return ""
	}
	return j.file.Name()
}

func (j *Journal) Write(p []byte) (int, error) {
	if j.file == nil {
		if err := j.create(); err != nil {
			return 0, err
		}
	}
	return j.file.Write(p)
}

func (j *Journal) create() error {
	dir, err := filepath.Abs(j.dir)
	if err != nil {
		return err
	}
	if err := makeDir(dir); err != nil {
		return err
	}
	name := j.consumer + time.Now().UTC().Format("-20060102T150405Z-") + rand.Text()[:6] + ".jsonl"
	if j.file, err = os.OpenFile(filepath.Join(dir, name), os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err != nil {
		return err
	}
	return syncDir(dir)
}

// makeDir is [os.MkdirAll] for folders that must survive a power cut.
func makeDir(dir string) error {
	parent := filepath.Dir(dir)
	if _, err := os.Stat(dir); !errors.Is(err, os.ErrNotExist) || parent == dir {
		return err
	}
	if err := makeDir(parent); err != nil {
		return err
	}
	if err := os.Mkdir(dir, 0o700); err != nil && !errors.Is(err, os.ErrExist) {
		return err
	}
	return syncDir(parent)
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

// Sync waits until what was written is on disk.
func (j *Journal) Sync() error {
	if j.file == nil {
		return nil
	}
	return j.file.Sync()
}

// Close closes the file.
func (j *Journal) Close() error {
	if j.file == nil {
		return nil
	}
	return j.file.Close()
}
