package yamlfile

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"
)

var (
	variable = regexp.MustCompile(`(?s)^([A-Za-z_]\w*)(:-(.*))?$`)
	// beforePassword matches a URL up to where its password starts.
	beforePassword = regexp.MustCompile(`^\w+://[^:/]*:$`)

	errReference = errors.New("a reference is ${NAME}, ${NAME:-default} or ${file:path}; write $${ for a literal ${")
)

// expand replaces the references in text, and reports whether it has any. What a
// reference gives is never expanded again, or read as YAML.
func (f *File) expand(text string) (expanded string, referred bool, err error) {
	var out strings.Builder
	for {
		before, after, found := strings.Cut(text, "${")
		if literal, escaped := strings.CutSuffix(before, "$"); found && escaped {
			out.WriteString(literal + "${")
			text = after
			continue
		}
		out.WriteString(before)
		if !found {
			return out.String(), referred, nil
		}
		reference, rest, closed := strings.Cut(after, "}")
		if !closed || strings.Contains(reference, "${") || !strings.HasPrefix(reference, "file:") && !variable.MatchString(reference) {
			return "", false, errReference
		}
		value, err := f.resolve(reference)
		if err != nil {
			return "", true, err
		}
		if strings.HasPrefix(rest, "@") && beforePassword.MatchString(out.String()) {
			value = strings.TrimPrefix(url.UserPassword("", value).String(), ":")
		}
		if out.WriteString(value); out.Len() > maxFileSize {
			return "", true, errors.New("the value is larger than 1 MiB; check its references")
		}
		text, referred = rest, true
	}
}

func (f *File) resolve(reference string) (string, error) {
	if path, ok := strings.CutPrefix(reference, "file:"); ok {
		data, err := readSmall(f.Path(path))
		value := strings.TrimRight(string(data), "\r\n")
		if err == nil && value == "" {
			err = fmt.Errorf("%s is empty; put the value in it", f.Path(path))
		}
		return value, err
	}
	parts := variable.FindStringSubmatch(reference)
	name, optional, fallback := parts[1], parts[2] != "", parts[3]
	value := strings.TrimRight(os.Getenv(name), "\r\n")
	if value == "" && !optional {
		return "", fmt.Errorf("the variable %s is unset or empty; set it, or give a default as in ${%[1]s:-value}", name)
	}
	return cmp.Or(value, fallback), nil
}
