package yamlfile

import (
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"pgregory.net/rapid"

	"github.com/settle/settle/retry"
)

const secret = "hunter2xyzzy"

type part struct {
	Text  string            `yaml:"text"`
	Count *int              `yaml:"count"`
	Rate  float64           `yaml:"rate"`
	On    bool              `yaml:"on"`
	Wait  time.Duration     `yaml:"wait"`
	Size  Size              `yaml:"size"`
	Mode  retry.Mode        `yaml:"mode"`
	List  []string          `yaml:"list"`
	Names map[string]string `yaml:"names"`
}

type sample struct {
	A     part            `yaml:"a"`
	Parts map[string]part `yaml:"parts"`
}

func parse(text string) (s sample, err error) {
	f, err := Parse("f.yaml", []byte(text), &s)
	if err != nil {
		return s, err
	}
	return s, f.Need("a", "parts")
}

func TestValuesAreReadAsWritten(t *testing.T) {
	t.Setenv("N", "7\n")
	t.Setenv("EMPTY", "")
	t.Setenv("TRICKY", "x\ncount: 1 # ${N}")
	for text, want := range map[string]part{
		"text: 0123":                      {Text: "0123"},
		"text: no":                        {Text: "no"},
		"text: pa$$word $N":               {Text: "pa$$word $N"},
		"text: $${N} ${N}${N}":            {Text: "${N} 77"},
		"text: ${TRICKY}":                 {Text: "x\ncount: 1 # ${N}"},
		"text: ${EMPTY:-a:b}":             {Text: "a:b"},
		"count: 010":                      {Count: new(10)},
		"count: '${N}'":                   {Count: new(7)},
		"count: ${EMPTY:-}":               {},
		"wait: ${N}m":                     {Wait: 7 * time.Minute},
		"wait: 0":                         {},
		"rate: .5":                        {Rate: 0.5},
		"on: Yes":                         {On: true},
		"size: 1.5 MB":                    {Size: 1_500_000},
		"mode: In_Place":                  {Mode: retry.InPlace},
		"list: [a.*, '#', '${N}']":        {List: []string{"a.*", "#", "7"}},
		"list: ['${EMPTY:-}', a, '']":     {List: []string{"a", ""}},
		"names: {a: '${EMPTY:-}', b: ''}": {Names: map[string]string{"b": ""}},
		"<<: {text: m, on: on}\n text: o": {Text: "o", On: true},
		"<<: [{text: 1}, {text: 2}]":      {Text: "1"},
	} {
		got, err := parse("a:\n " + text)
		if diff := cmp.Diff(want, got.A); err != nil || diff != "" {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
}

func TestFilesAreReadAsEditorsSaveThem(t *testing.T) {
	const plain = "x-usual: &usual\n  text: café\nparts:\n  one: *usual\n  two:\n"
	wide := []byte{0xff, 0xfe}
	for _, unit := range utf16.Encode([]rune(plain)) {
		wide = append(wide, byte(unit), byte(unit>>8))
	}
	for _, text := range []string{plain, "\ufeff" + plain, strings.ReplaceAll(plain, "\n", " \r\n\r\n"), "# title\n---\n" + plain + "---\n", string(wide)} {
		got, err := parse(text)
		if diff := cmp.Diff(map[string]part{"one": {Text: "café"}, "two": {}}, got.Parts); err != nil || diff != "" {
			t.Errorf("%q: %v\n%s", text, err, diff)
		}
	}
	for _, text := range []string{"", "# nothing yet\n"} {
		if _, err := parse(text); err != nil {
			t.Errorf("%q: %v", text, err)
		}
	}
}

func TestErrorsGiveTheLineAndFixButNoValue(t *testing.T) {
	for text, want := range map[string]string{
		"a:\n txet: SECRET":               `f.yaml:2: a: key "txet" is not known here; did you mean "text"?`,
		"a: {text:SECRET}":                "f.yaml:1: a: this key is not known here; use one of text, count",
		"a:\n text:SECRET":                "f.yaml:1: a: takes a section",
		"text: SECRET":                    "it belongs at a.text or parts.NAME.text",
		"a:\n text: 1\n text: SECRET":     `f.yaml:3: a: key "text" is on line 2 too`,
		"a:\n text:":                      "f.yaml:2: a.text: has no value",
		"a:\n text: #SECRET":              "f.yaml:2: a.text: has no value",
		"a:\n text: *SECRET":              "f.yaml:2: a * or ! here",
		"a:\n text: !SECRET":              "f.yaml:2: a.text: a leading !",
		"a:\n text: !!SECRET x":           "f.yaml:2: a.text: a leading !",
		"a:\n text: {SECRET}":             "f.yaml:2: a.text: takes one value",
		"a:\n text: @SECRET":              "f.yaml:2: ",
		"a:\n text: 'SECRET\n\n":          "line 2",
		"a:\n text: ${SECRET":             "f.yaml:2: a.text: a reference is",
		"a:\n text: ${-SECRET}":           "f.yaml:2: a.text: a reference is",
		"a:\n text: ${file:missing}":      "f.yaml:2: a.text: open missing: no such file",
		"a:\n text: caf\xe9\n":            "save it as UTF-8",
		"a:\n count: SECRET":              "f.yaml:2: a.count: takes a whole number",
		"a:\n count: 1.000":               "takes a whole number",
		"a:\n count: -1":                  "takes a whole number",
		"a:\n rate: 0,5":                  "takes a number",
		"a:\n rate: NaN":                  "takes a number",
		"a:\n size: 1,5MB":                "takes a size",
		"a:\n wait: 30":                   "has no unit",
		"a:\n wait: 7d":                   "168h",
		"a:\n on: SECRET":                 "takes true or false",
		"a:\n mode: SECRET":               "takes one of auto, in_place, broker",
		"a:\n list: SECRET":               "takes a list",
		"a:\n\ttext: SECRET":              "f.yaml:2: a tab or a no-break space",
		"a:\n text:\u00a0SECRET\n on: on": "f.yaml:2: a tab or a no-break space",
		"a: &a\n <<: *a":                  "refers to itself",
		"a:\n---\nparts:":                 "f.yaml:2: a second document",
		"SECRET":                          "f.yaml:1: takes a section",
	} {
		_, err := parse(strings.ReplaceAll(text, "SECRET", secret))
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), secret) {
			t.Errorf("%q gave %v; want %q and no secret", text, err, want)
		}
	}
}

func TestEveryMistakeIsReportedUpToALimit(t *testing.T) {
	text := []byte("parts:\n")
	for i := range 100 {
		text = fmt.Appendf(text, " p%d: {wait: 1}\n", i)
	}
	if _, err := parse(string(text)); strings.Count(err.Error(), "no unit") != maxProblems {
		t.Errorf("got %v", err)
	}
}

func TestFilesAreFoundBesideTheFileAndHaveALimit(t *testing.T) {
	dir := t.TempDir()
	for name, content := range map[string]string{
		"f.yaml": "a:\n text: ${file:secret}\nparts:\n big:\n  text: ${file:big}\n empty:\n  text: ${file:empty}",
		"secret": "\ufeff pass word\r\n", "big": strings.Repeat("x", maxFileSize+1), "empty": "\n",
	} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	var s sample
	f, err := Read(filepath.Join(dir, "f.yaml"), &s)
	if err != nil || f.Need("a") != nil || s.A.Text != " pass word" {
		t.Fatalf("got %q, %v", s.A.Text, errors.Join(err, f.Need("a")))
	}
	if got := fmt.Sprint(f.Need("parts")); !strings.Contains(got, "larger than 1 MiB") || !strings.Contains(got, "is empty") {
		t.Errorf("got %s", got)
	}
}

func TestAnyPasswordSurvivesInAURL(t *testing.T) {
	setenv := t.Setenv
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.StringMatching(`[ -~é]{1,20}`).Draw(t, "password")
		setenv("PASSWORD", want)
		s, err := parse("a:\n text: amqp://user:${PASSWORD}@host/vhost")
		u, parseErr := url.Parse(s.A.Text)
		if err != nil || parseErr != nil {
			t.Fatal(err, parseErr)
		}
		if got, _ := u.User.Password(); got != want || u.Host != "host" {
			t.Fatalf("%s has password %q", s.A.Text, got)
		}
	})
}

func FuzzParse(f *testing.F) {
	f.Add("x-a: &a {text: 'a ${B:-c} $${d}', wait: 1s}\nparts: {p: {<<: [*a], list: [*a]}}\na:\n  count: 1\n  size: 2KiB")
	f.Add("a: &a {<<: *a}")
	f.Fuzz(func(t *testing.T, text string) {
		if strings.Contains(text, "file") || strings.Contains(text, `\`) {
			t.Skip("it might read a file")
		}
		if _, err := parse(text); err != nil && !strings.HasPrefix(err.Error(), "f.yaml") {
			t.Errorf("the error names no file: %v", err)
		}
	})
}
