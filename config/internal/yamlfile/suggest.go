package yamlfile

import (
	"fmt"
	"reflect"
	"regexp"
	"strings"

	"github.com/agnivade/levenshtein"
)

var plainKey = regexp.MustCompile(`^[A-Za-z_][\w.-]{0,59}$`)

// describeKey quotes only what looks like a key: "password:secret" is one to YAML.
func describeKey(key string) string {
	if !plainKey.MatchString(key) {
		return "this key"
	}
	return fmt.Sprintf("key %q", key)
}

func unknownKey(key string, fields []Field, root reflect.Type) error {
	keys := make([]string, len(fields))
	for i, f := range fields {
		keys[i] = f.Key
	}
	fix := "use one of " + strings.Join(keys, ", ")
	if homes := homesOf(key, root, ""); len(homes) > 0 {
		fix = "it belongs at " + strings.Join(homes, " or ")
	}
	if near := Nearest(key, keys); near != "" {
		fix = fmt.Sprintf("did you mean %q?", near)
	}
	return fmt.Errorf("%s is not known here; %s", describeKey(key), fix)
}

// homesOf lists the places below t that take the key.
func homesOf(key string, t reflect.Type, prefix string) []string {
	var homes []string
	switch t.Kind() {
	case reflect.Pointer:
		return homesOf(key, t.Elem(), prefix)
	case reflect.Map:
		return homesOf(key, t.Elem(), prefix+"NAME.")
	case reflect.Struct:
		for _, f := range Fields(t) {
			if f.Key == key {
				homes = append(homes, prefix+key)
			}
			homes = append(homes, homesOf(key, f.Type, prefix+f.Key+".")...)
		}
	}
	return homes
}

// Nearest returns the candidate that word is most likely a slip for, or "".
func Nearest(word string, candidates []string) string {
	const longest = 256
	fold := func(s string) string {
		return strings.NewReplacer("_", "", "-", "").Replace(strings.ToLower(s[:min(len(s), longest)]))
	}
	word = fold(word)
	best, least := "", min(len(word)/2, 2)+1
	for _, c := range candidates {
		if distance := levenshtein.ComputeDistance(word, fold(c)); distance < least {
			best, least = c, distance
		}
	}
	return best
}
