package deadletter_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	xunicode "golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"github.com/settle/settle/deadletter"
	"github.com/settle/settle/deadletter/internal/fake"
	"github.com/settle/settle/handler"
	"github.com/settle/settle/internal/stamp"
)

type decimal struct {
	Scale uint8
	Value int32
}

type typedQueue struct{ *fake.Queue }

func (typedQueue) HeaderTypes() []any { return []any{decimal{}} }

func export(t rapid.TB, all ...*deadletter.Letter) string {
	m, q := filled(0)
	q.Add(all...)
	var file strings.Builder
	if n, err := m.Export(context.Background(), &file, deadletter.ExportOptions{}); err != nil || n != len(all) || q.Depth() != n {
		t.Fatalf("exported %d, %v", n, err)
	}
	return file.String()
}

// imported returns what a file sends, without the settle-* headers.
func imported(file string) (letters, error) {
	m, q := filled(0)
	m.Queue = typedQueue{q}
	_, err := m.Import(context.Background(), strings.NewReader(file), deadletter.ImportOptions{
		RedriveOptions: deadletter.RedriveOptions{OutOfOrder: true, Trial: -1},
	})
	for _, l := range q.Sent() {
		l.Message.Headers = stamp.Strip(l.Message.Headers)
	}
	return q.Sent(), err
}

func anyBytes() *rapid.Generator[string] {
	return rapid.OneOf(rapid.String(), rapid.Map(rapid.SliceOf(rapid.Byte()), func(b []byte) string { return string(b) }))
}

func anyValue(depth int) *rapid.Generator[any] {
	kinds := []*rapid.Generator[any]{
		rapid.SampledFrom([]any{nil, []byte(nil), math.NaN(), math.Inf(-1), decimal{2, -150}, noon.Add(1), time.Unix(noon.UnixMilli(), 0)}),
		anyBytes().AsAny(), rapid.Map(anyBytes(), func(s string) any { return []byte(s) }), rapid.Bool().AsAny(),
		rapid.Int().AsAny(), rapid.Int8().AsAny(), rapid.Int16().AsAny(), rapid.Int32().AsAny(), rapid.Int64().AsAny(),
		rapid.Uint8().AsAny(), rapid.Uint16().AsAny(), rapid.Uint32().AsAny(), rapid.Uint64().AsAny(),
		rapid.Float32().AsAny(), rapid.Float64().AsAny(),
	}
	if depth > 0 {
		kinds = append(kinds, rapid.SliceOfN(anyValue(depth-1), 0, 3).AsAny(), rapid.MapOfN(anyBytes(), anyValue(depth-1), 0, 3).AsAny())
	}
	return rapid.OneOf(kinds...)
}

func TestExportAndImportKeepEveryValue(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := &deadletter.Letter{Ref: "0", Properties: map[string]string{"priority": anyBytes().Draw(t, "property")}}
		want.Message, want.Record = deadMessage()
		m := &want.Message
		m.ID, m.Key, m.Type = anyBytes().Draw(t, "id"), anyBytes().Draw(t, "key"), anyBytes().Draw(t, "type")
		m.Origin.Offset = rapid.Int64Min(-1).Draw(t, "offset")
		m.Body = rapid.SampledFrom([][]byte{nil, {}, []byte("null"), []byte(anyBytes().Draw(t, "text"))}).Draw(t, "body")
		for _, v := range rapid.SliceOf(anyValue(2)).Draw(t, "values") {
			m.Headers = append(m.Headers, handler.Header{Key: rapid.SampledFrom([]string{"a", "b", "", "\xff"}).Draw(t, "header"), Value: v})
		}
		file := export(t, want)
		if strings.ContainsFunc(strings.TrimSuffix(file, "\n"), func(r rune) bool { return !unicode.IsGraphic(r) }) {
			t.Errorf("the line is not inert: %q", file)
		}
		got, err := imported(file)
		m.Redrives, m.ExpiresAt = m.Redrives+1, time.Time{}
		if diff := cmp.Diff(letters{want}, got, cmpopts.EquateNaNs()); err != nil || diff != "" {
			t.Errorf("%v %s", err, diff)
		}
	})
}

func TestFormatIsStable(t *testing.T) {
	const want = `{"version":1,"source":"orders","group":"billing","id":"order-1","type":"OrderPlaced","body":"{\"order\":1}",` +
		`"headers":[{"key":"tenant","value":"north"},{"key":"shard","type":"int32","value":1}],"origin":{"entity":"orders","offset":"1"},` +
		`"failure":{"reason":"ValidationFailed","error":"quantity -1 is negative","attempts":8,"dead_at":"2026-03-01T12:01:00Z"},"ref":"0"}` + "\n"
	if got := export(t, letter(1)); got != want {
		t.Errorf("got %s", got)
	}
}

func TestOtherClientsTypesBecomeText(t *testing.T) {
	type symbol string
	type table map[string]any
	l := letter(0)
	l.Message.Headers = handler.Headers{{Key: "s", Value: symbol("x")}, {Key: "t", Value: table{"a": true}}, {Key: "m", Value: map[any]any{1: 2}}}
	got, err := imported(export(t, l))
	want := handler.Headers{{Key: "s", Value: "x"}, {Key: "t", Value: map[string]any{"a": true}}, {Key: "m", Value: "map[1:2]"}}
	if err != nil || !cmp.Equal(want, got[0].Message.Headers) {
		t.Errorf("got %v, %v", got, err)
	}
}

func TestFilesAsEditorsSaveThemAreRead(t *testing.T) {
	file := strings.Replace(export(t, letter(0), letter(1)), `{\"order\":1}`, "café", 1)
	utf16, _ := xunicode.UTF16(xunicode.LittleEndian, xunicode.UseBOM).NewEncoder().String(file)
	for name, saved := range map[string]string{
		"byte-order marks": "\uFEFF" + strings.Replace(file, "\n", "\n\uFEFF", 1),
		"CRLF and blanks":  "\r\n " + strings.ReplaceAll(file, "\n", " \r\n\r\n"),
		"no last line end": strings.TrimSpace(file),
		"retyped values":   strings.NewReplacer("01T12", "01 12", `"int32"`, `"Int32 "`).Replace(file),
		"UTF-16":           utf16,
	} {
		if got, err := imported(saved); err != nil || len(got) != 2 || string(got[1].Message.Body) != "café" {
			t.Errorf("%s: got %d letters, %v", name, len(got), err)
		}
	}
}

func TestDamagedLineIsNamedBeforeAnythingIsSent(t *testing.T) {
	good := strings.Repeat(export(t, letter(0)), 1500)
	const start = `{"version":1,"body":""`
	for line, want := range map[string]string{
		start:                              "cut short",
		start + `},`:                       "no comma",
		start + `,"boddy":1}`:              `unknown field "boddy"`,
		start + `,"redrives":"x"}`:         `"redrives" cannot be`,
		start + `,"enqueued_at":"today"}`:  `"today" is not a time`,
		start + `,"source":"refunds"}`:     "another consumer",
		start + ",\"id\":\"caf\xe9\"}":     "save the file as UTF-8",
		`{`:                                "jq -c",
		`{"version":2,"new":1}`:            "reads version 1",
		`{"body":""}`:                      `"version"`,
		`{"version":1}`:                    `"body" is missing`,
		`{"version":1,"body":{"order":1}}`: "inside a string",
		`{"version":1,"body":"{"a":1}"}`:   `write a quote as \"`,

		`{"version":1,"body":{"base64":"!"}}`:                         "base64",
		start + `,"headers":[{"key":"n","value":1}]}`:                 `give it a "type"`,
		start + `,"headers":[{"key":"n","type":"int8","value":300}]}`: "not a valid int8",
		start + `,"headers":[{"key":"n","type":"long","value":3}]}`:   `"long" is not one of`,
		start + `,"headers":[{"key":"settle-id","value":"x"}]}`:       "reserved",
	} {
		before, number := good[:2*len(good)/1500], 4
		if line == start { // one case lies beyond the first batch
			before, number = good, 1502
		}
		sent, err := imported(before + "\n" + line + "\n")
		if at, ok := errors.AsType[*deadletter.LineError](err); !ok || at.Line != number || !strings.Contains(err.Error(), want) || sent != nil {
			t.Errorf("%s: sent %d, with error %v; want %q", line, len(sent), err, want)
		}
	}
}

func TestImportFollowsTheRulesOfARedrive(t *testing.T) {
	from, _ := filled(6, awkward)
	var file bytes.Buffer
	if _, err := from.Export(t.Context(), &file, deadletter.ExportOptions{}); err != nil {
		t.Fatal(err)
	}
	to, q := filled(2)
	to.Source = "orders-v2"
	r, err := to.Import(t.Context(), bytes.NewReader(file.Bytes()), deadletter.ImportOptions{Retarget: true})
	if err != nil || r.Done != 1 || r.Skipped.Total() != 5 || q.Depth() != 2 || q.Sent()[0].Message.Headers.Text(stamp.Source) != "orders-v2" {
		t.Errorf("got %+v, %v", r, err)
	}
}

func FuzzImport(f *testing.F) {
	f.Add(export(f, letter(0)))
	f.Add(`{"version":1,"body":null,"headers":[{"key":"t","type":"table","value":[{"key":"a","type":"time","value":"@1"}]}]}`)
	f.Fuzz(func(t *testing.T, file string) {
		sent, err := imported(file)
		if _, named := errors.AsType[*deadletter.LineError](err); err != nil && (!named || sent != nil) {
			t.Errorf("sent %d, with error %v", len(sent), err)
		}
	})
}

func BenchmarkExport(b *testing.B) {
	l := letter(0)
	l.Message.Body = bytes.Repeat([]byte(`{"sku":"abc-123","n":12},`), 40)
	m := deadletter.Manager{Source: "orders", Queue: stream{length: b.N, make: func(int) *deadletter.Letter { return l }}}
	if _, err := m.Export(b.Context(), io.Discard, deadletter.ExportOptions{}); err != nil {
		b.Fatal(err)
	}
}
