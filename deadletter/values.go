package deadletter

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/settle/settle/internal/inert"
)

// A blob is any bytes. It is written as a JSON string if it is text, and otherwise
// as {"base64": "..."}.
type blob string

func (b blob) encode() json.RawMessage {
	if !inert.IsText(string(b)) {
		return append(base64.StdEncoding.AppendEncode([]byte(`{"base64":"`), []byte(b)), `"}`...)
	}
	data, _ := inert.JSON(string(b)) // a string always encodes
	return data[:len(data)-1]
}

func (b blob) MarshalJSON() ([]byte, error) { return b.encode(), nil }

func (b *blob) UnmarshalJSON(data []byte) error {
	if data[0] == '"' || isNull(data) {
		return json.Unmarshal(data, (*string)(b))
	}
	var binary struct {
		Base64 *string `json:"base64"`
	}
	if decodeStrictly(data, &binary) != nil || binary.Base64 == nil {
		return errors.New(`a value must be a string in quotes, or {"base64": "..."}; JSON content goes inside a string`)
	}
	raw, err := base64.StdEncoding.DecodeString(*binary.Base64)
	*b = blob(raw)
	return err
}

func isNull(data []byte) bool { return string(data) == "null" }

// An instant is written in RFC 3339. One outside that format's years, as when a
// producer takes milliseconds for seconds, is written as "@" and its Unix time.
type instant time.Time

func (i instant) IsZero() bool { return time.Time(i).IsZero() }

func (i instant) MarshalText() ([]byte, error) {
	t := time.Time(i).UTC()
	if t.Year() < 0 || t.Year() > 9999 {
		return fmt.Appendf(nil, "@%d", t.Unix()), nil
	}
	return t.MarshalText()
}

func (i *instant) UnmarshalText(text []byte) error {
	t, err := time.Parse(time.RFC3339Nano, strings.Replace(string(text), " ", "T", 1))
	if unix, ok := strings.CutPrefix(string(text), "@"); ok {
		var seconds int64
		seconds, err = strconv.ParseInt(unix, 10, 64)
		t = time.Unix(seconds, 0)
	}
	if err != nil {
		return fmt.Errorf("%.40q is not a time such as 2026-03-01T14:30:00Z", text)
	}
	*i = instant(t.UTC())
	return nil
}
