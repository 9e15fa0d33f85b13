package yamlfile

import (
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"
)

// maxKeys bounds the work that aliases can multiply.
const maxKeys = 50_000

type decoder struct {
	*File
	root     reflect.Type
	keys     int
	problems []error
}

func (d *decoder) fail(s setting, err error) {
	if len(d.problems) < maxProblems {
		d.problems = append(d.problems, d.at(s, err))
	}
}

func (s setting) child(key *yaml.Node, field string) setting {
	return setting{line: key.Line, path: append(slices.Clip(s.path), key.Value), fields: append(slices.Clip(s.fields), field)}
}

func isEmpty(n *yaml.Node) bool { return n.Kind == yaml.ScalarNode && n.ShortTag() == "!!null" }

func target(n *yaml.Node) *yaml.Node {
	if n.Kind == yaml.AliasNode {
		return n.Alias
	}
	return n
}

func (d *decoder) decode(n *yaml.Node, v reflect.Value, s setting) {
	n = target(n)
	switch {
	case n.Style&yaml.TaggedStyle != 0:
		d.fail(s, errors.New("a leading ! makes a YAML tag; put quotes around the value"))
	case v.Kind() == reflect.Pointer && v.Type().Elem().Kind() == reflect.Struct:
		v.Set(reflect.New(v.Type().Elem()))
		d.decode(n, v.Elem(), s)
	case v.Kind() == reflect.Struct:
		d.decodeStruct(n, v, s)
	case v.Kind() == reflect.Map:
		d.decodeMap(n, v, s)
	case v.Kind() == reflect.Slice:
		d.decodeList(n, v, s)
	case n.Kind != yaml.ScalarNode:
		d.fail(s, errors.New("takes one value, not a list or a section; put quotes around a value that starts with [ or {"))
	case isEmpty(n):
		d.fail(s, errors.New("has no value; give one, or remove the line"))
	default:
		d.decodeScalar(n.Value, v, s)
	}
}

func (d *decoder) decodeStruct(n *yaml.Node, v reflect.Value, s setting) {
	fields := Fields(v.Type())
	for _, e := range d.entries(n, s) {
		i := slices.IndexFunc(fields, func(f Field) bool { return f.Key == e.key.Value })
		switch {
		case i >= 0:
			child := s.child(e.key, fields[i].Name)
			d.settings = append(d.settings, child)
			d.decode(e.value, v.FieldByIndex(fields[i].Index), child)
		case len(s.path) == 0 && strings.HasPrefix(e.key.Value, "x-"): // a place for anchors
		case len(d.problems) < maxProblems:
			d.fail(setting{line: e.key.Line, path: s.path}, unknownKey(e.key.Value, fields, d.root))
		}
	}
}

func (d *decoder) decodeMap(n *yaml.Node, v reflect.Value, s setting) {
	v.Set(reflect.MakeMap(v.Type()))
	for _, e := range d.entries(n, s) {
		child, value := s.child(e.key, strconv.Quote(e.key.Value)), reflect.New(v.Type().Elem()).Elem()
		d.settings = append(d.settings, child)
		if d.decode(e.value, value, child); !leftUnset(e.value, value) {
			v.SetMapIndex(reflect.ValueOf(e.key.Value), value)
		}
	}
}

func (d *decoder) decodeList(n *yaml.Node, v reflect.Value, s setting) {
	if n.Kind != yaml.SequenceNode {
		d.fail(s, errors.New("takes a list; write it as [one, two]"))
		return
	}
	if !d.spend(len(n.Content), s) {
		return
	}
	for _, item := range n.Content {
		s.line = item.Line
		value := reflect.New(v.Type().Elem()).Elem()
		if d.decode(item, value, s); !leftUnset(item, value) {
			v.Set(reflect.Append(v, value))
		}
	}
}

// leftUnset tells a reference that gave nothing from text that was written as empty.
func leftUnset(n *yaml.Node, v reflect.Value) bool {
	return v.Kind() == reflect.String && v.IsZero() && target(n).Value != ""
}

func (d *decoder) decodeScalar(text string, v reflect.Value, s setting) {
	expanded, referred, err := d.expand(text)
	if err == nil && (expanded != "" || !referred) {
		err = Set(v.Addr().Interface(), expanded)
	}
	switch {
	case err == nil:
	case !referred:
		d.fail(s, err)
	case len(d.unresolved[s.path[0]]) < maxProblems:
		d.unresolved[s.path[0]] = append(d.unresolved[s.path[0]], d.at(s, err))
	}
}

func (d *decoder) spend(keys int, s setting) bool {
	if d.keys <= maxKeys && d.keys+keys > maxKeys {
		d.fail(s, fmt.Errorf("the file has over %d settings once its aliases are followed; look for an alias that refers to itself", maxKeys))
	}
	d.keys += keys
	return d.keys <= maxKeys
}

type entry struct{ key, value *yaml.Node }

// entries lists a section's own keys, and then those that << merges in and it lacks.
func (d *decoder) entries(n *yaml.Node, s setting) []entry {
	var all []entry
	taken := map[string]bool{}
	for pending := []*yaml.Node{n}; len(pending) > 0; {
		section := target(pending[0])
		pending = pending[1:]
		if section.Kind != yaml.MappingNode && !isEmpty(section) {
			d.fail(s, errors.New(`takes a section of "key: value" lines, with a space after each colon`))
			return nil
		}
		if !d.spend(len(section.Content)/2+1, s) {
			return nil
		}
		lines := map[string]int{}
		for pair := range slices.Chunk(section.Content, 2) {
			key, value := target(pair[0]), target(pair[1])
			switch {
			case key.Kind != yaml.ScalarNode:
				d.fail(setting{line: key.Line, path: s.path}, errors.New("a key must be a name; check the indentation"))
			case lines[key.Value] > 0:
				d.fail(setting{line: key.Line, path: s.path}, fmt.Errorf("%s is on line %d too; keep one", describeKey(key.Value), lines[key.Value]))
			case key.ShortTag() == "!!merge" && value.Kind == yaml.SequenceNode:
				pending = slices.Concat(value.Content, pending)
			case key.ShortTag() == "!!merge":
				pending = slices.Insert(pending, 0, value)
			case !taken[key.Value]:
				all = append(all, entry{key, value})
			}
			taken[key.Value], lines[key.Value] = true, key.Line
		}
	}
	return all
}

// A Field is a field of a struct that a file can set.
type Field struct {
	reflect.StructField
	Key string
}

// Fields lists the fields of t that have a yaml tag, promoted ones included.
func Fields(t reflect.Type) []Field {
	var fields []Field
	for _, f := range reflect.VisibleFields(t) {
		if key, _, _ := strings.Cut(f.Tag.Get("yaml"), ","); key != "" && key != "-" {
			fields = append(fields, Field{f, key})
		}
	}
	return fields
}
