package yamlfile

import (
	"encoding"
	"errors"
	"fmt"
	"math"
	"reflect"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
)

// A Size is a number of bytes, written as 65536, 64KiB or 1.5MB.
type Size int

// Set parses text into the string, bool, number, duration, [Size] or named constant that
// target points to, through a further pointer if need be. No number may be negative.
func Set(target any, text string) error {
	v := reflect.ValueOf(target).Elem()
	if v.Kind() == reflect.Pointer {
		v.Set(reflect.New(v.Type().Elem()))
		return Set(v.Interface(), text)
	}
	if v.Kind() == reflect.String {
		v.SetString(text)
		return nil
	}
	var err error
	switch text = strings.TrimSpace(text); p := target.(type) {
	case *bool:
		*p, err = parseBool(text)
	case *int:
		if *p, err = strconv.Atoi(text); err != nil || *p < 0 {
			err = errors.New("takes a whole number from 0 up, in digits alone")
		}
	case *float64:
		if *p, err = strconv.ParseFloat(text, 64); err != nil || !(*p >= 0) || math.IsInf(*p, 0) {
			err = errors.New("takes a number from 0 up, such as 20 or 0.5")
		}
	case *time.Duration:
		*p, err = parseDuration(text)
	case *Size:
		*p, err = parseSize(text)
	case encoding.TextUnmarshaler:
		if p.UnmarshalText([]byte(text)) != nil {
			err = fmt.Errorf("takes one of %s", strings.Join(Names(v.Type()), ", "))
		}
	default:
		err = fmt.Errorf("a %v cannot be set from text", v.Type())
	}
	return err
}

// Names lists the names of an integer type's constants, which count from 0. It is empty for other types.
func Names(t reflect.Type) []string {
	var names []string
	p := reflect.New(t)
	if _, named := p.Interface().(encoding.TextUnmarshaler); !named || t.Kind() != reflect.Int {
		return nil
	}
	for i := int64(0); ; i++ {
		p.Elem().SetInt(i)
		name := fmt.Sprint(p.Elem().Interface())
		if name == strconv.FormatInt(i, 10) {
			return names
		}
		names = append(names, name)
	}
}

func parseBool(text string) (bool, error) {
	switch strings.ToLower(text) {
	case "true", "yes", "on":
		return true, nil
	case "false", "no", "off":
		return false, nil
	}
	return false, errors.New("takes true or false")
}

func parseDuration(text string) (time.Duration, error) {
	d, err := time.ParseDuration(text)
	if err == nil && d >= 0 {
		return d, nil
	}
	if _, err := strconv.ParseUint(text, 10, 64); err == nil {
		return 0, errors.New("the duration has no unit; add ms, s, m or h, as in 30s")
	}
	return 0, errors.New("takes a duration such as 500ms, 30s, 1h30m or, for a week, 168h")
}

func parseSize(text string) (Size, error) {
	n, err := humanize.ParseBytes(text)
	if err != nil || n > math.MaxInt || strings.Contains(text, ",") { // it would read 1,5MB as 15MB
		return 0, errors.New("takes a size such as 65536, 512KiB or 1.5MB")
	}
	return Size(n), nil
}
