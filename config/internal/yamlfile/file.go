// Package yamlfile reads a YAML file of settings into a tagged struct, strictly.
//
// It resolves references to variables and files, and remembers where each setting
// stands. Its errors give the file, the line and a fix, and never quote a value,
// since any value may be a secret in the wrong place.
package yamlfile

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

const (
	maxFileSize = 1 << 20
	maxProblems = 20
)

// A File is what is known of a file besides its values. The zero value is a file with no settings.
type File struct {
	name     string
	settings []setting
	// unresolved holds the failures of references, by top-level key.
	unresolved map[string][]error
}

// A setting is a key that the file has.
type setting struct {
	line int
	// path leads to it in the file, and fields in the struct.
	path, fields []string
}

// Read decodes the named file into the struct that target points to. A reference that
// cannot be resolved leaves its setting unset, and is reported by [File.Need].
func Read(name string, target any) (*File, error) {
	data, err := readSmall(name)
	if err != nil {
		return nil, err
	}
	return Parse(name, data, target)
}

// Parse is [Read] for a file's content.
func Parse(name string, data []byte, target any) (*File, error) {
	f := &File{name: name, unresolved: map[string][]error{}}
	var documents []yaml.Node
	if err := yaml.Load(data, &documents, yaml.WithAllDocuments()); err != nil {
		return nil, f.syntaxError(err, data)
	}
	documents = slices.DeleteFunc(documents, func(n yaml.Node) bool { return len(n.Content) == 0 || isEmpty(n.Content[0]) })
	if len(documents) > 1 {
		return nil, fmt.Errorf("%s:%d: a second document starts here; remove the --- line", name, documents[1].Line)
	}
	d := decoder{File: f, root: reflect.TypeOf(target).Elem()}
	for _, document := range documents {
		d.decode(document.Content[0], reflect.ValueOf(target).Elem(), setting{line: document.Content[0].Line})
	}
	return f, errors.Join(d.problems...)
}

func readSmall(name string) ([]byte, error) {
	file, err := os.Open(name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxFileSize+1))
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("%s is larger than 1 MiB; check the path", name)
	}
	return bytes.TrimPrefix(data, []byte("\ufeff")), err
}

// unseenSpace matches indentation, or the gap after a key, that only looks like spaces.
var unseenSpace = regexp.MustCompile(`(?m)^ *(\t+ *[^\s#]|([\w.-]+:)?\x{a0})`)

func lineOf(data []byte, offset int) int { return 1 + bytes.Count(data[:offset], []byte("\n")) }

func (f *File) syntaxError(err error, data []byte) error {
	const fix = "check the indentation, and put quotes around a value that has any of : # { } [ ] , * & ! % @"
	e, ok := errors.AsType[*yaml.LoadError](err)
	unseen := unseenSpace.FindIndex(data)
	switch {
	case !ok:
		return fmt.Errorf("%s: not valid YAML; %s", f.name, fix)
	case e.Stage == yaml.ReaderStage:
		return fmt.Errorf("%s: not text that YAML allows; save it as UTF-8, without control characters", f.name)
	case e.Stage != yaml.ScannerStage && e.Stage != yaml.ParserStage: // the later stages quote the input
		return fmt.Errorf("%s:%d: a * or ! here starts no valid alias or tag; put quotes around the value", f.name, e.Mark.Line)
	case unseen != nil && lineOf(data, unseen[0]) <= e.Mark.Line:
		return fmt.Errorf("%s:%d: a tab or a no-break space stands where YAML needs plain spaces; replace it", f.name, lineOf(data, unseen[0]))
	case e.ContextMark.Line > 0 && e.ContextMark.Line != e.Mark.Line:
		return fmt.Errorf("%s:%d: %s, in what starts on line %d; %s", f.name, e.Mark.Line, e.Message, e.ContextMark.Line, fix)
	}
	return fmt.Errorf("%s:%d: %s; %s", f.name, e.Mark.Line, e.Message, fix)
}

// Need returns the failures of the references under the given top-level keys.
func (f *File) Need(keys ...string) error {
	var errs []error
	for _, key := range keys {
		errs = append(errs, f.unresolved[key]...)
	}
	return errors.Join(errs...)
}

// Path resolves a path that the file gives against the file's own directory.
func (f *File) Path(path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return filepath.Join(filepath.Dir(f.name), path)
}

// At puts the place of a setting before err. It returns err itself if the file lacks the setting.
func (f *File) At(err error, path ...string) error {
	i := slices.IndexFunc(f.settings, func(s setting) bool { return slices.Equal(s.path, path) })
	if err == nil || i < 0 {
		return err
	}
	return f.at(f.settings[i], err)
}

func (f *File) at(s setting, err error) error {
	if len(s.path) == 0 {
		return fmt.Errorf("%s:%d: %w", f.name, s.line, err)
	}
	return fmt.Errorf("%s:%d: %s: %w", f.name, s.line, strings.Join(s.path, "."), err)
}

var quotedOrWord = regexp.MustCompile(`"[^"]*"|\w+`)

// Blame is [File.At] for an error that names struct fields and quotes map keys. It picks the
// setting below path that the error names most fully, and returns err itself if it names none.
func (f *File) Blame(err error, path ...string) error {
	if err == nil {
		return nil
	}
	words := quotedOrWord.FindAllString(err.Error(), -1)
	var best setting
	most := 0
	for _, s := range f.settings {
		if len(s.path) <= len(path) || !slices.Equal(s.path[:len(path)], path) || !slices.Contains(words, s.fields[len(s.fields)-1]) {
			continue
		}
		named := 0
		for _, field := range s.fields {
			if slices.Contains(words, field) {
				named++
			}
		}
		if named > most {
			best, most = s, named
		}
	}
	if most == 0 {
		return err
	}
	return f.at(best, err)
}
