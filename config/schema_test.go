package config

import (
	"bytes"
	"encoding/json"
	"flag"
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/jsonschema-go/jsonschema"
	"go.yaml.in/yaml/v4"

	"github.com/settle/settle/config/internal/yamlfile"
)

var update = flag.Bool("update", false, "rewrite schema.json")

type object = map[string]any

// comments holds the comments of struct fields, by package path and then "Type.Field".
type comments map[string]map[string]string

func (c comments) of(t reflect.Type, field string) string {
	path := t.PkgPath()
	if c[path] == nil {
		c[path] = map[string]string{}
		dir := strings.Replace(path, "github.com/settle/settle", "..", 1)
		for _, name := range must(filepath.Glob(dir + "/*.go")) {
			for node := range ast.Preorder(must(parser.ParseFile(token.NewFileSet(), name, nil, parser.ParseComments))) {
				if spec, ok := node.(*ast.TypeSpec); ok && !strings.HasSuffix(name, "_test.go") {
					c.add(path, spec)
				}
			}
		}
	}
	if text := c[path][t.Name()+"."+field]; text != "" || mirrors()[t] == nil {
		return text
	}
	return c.of(mirrors()[t], field)
}

func (c comments) add(path string, spec *ast.TypeSpec) {
	if s, ok := spec.Type.(*ast.StructType); ok {
		for _, f := range s.Fields.List {
			for _, name := range f.Names {
				c[path][spec.Name.Name+"."+name.Name] = strings.NewReplacer("[", "", "]", "").Replace(strings.Join(strings.Fields(f.Doc.Text()), " "))
			}
		}
	}
}

func (c comments) schema(t reflect.Type) object {
	orReference := func(s object) object { return object{"anyOf": []object{s, {"$ref": "#/definitions/reference"}}} }
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return c.schema(t.Elem())
	case t == reflect.TypeFor[time.Duration]():
		return object{"$ref": "#/definitions/duration"}
	case t == reflect.TypeFor[yamlfile.Size]():
		return object{"$ref": "#/definitions/size"}
	case yamlfile.Names(t) != nil:
		return orReference(object{"enum": yamlfile.Names(t)})
	case kind == reflect.Int:
		return object{"$ref": "#/definitions/count"}
	case kind == reflect.Float64:
		return orReference(object{"type": "number", "minimum": 0})
	case kind == reflect.Bool:
		return object{"$ref": "#/definitions/switch"}
	case kind == reflect.String:
		return object{"type": "string"}
	case kind == reflect.Slice:
		return object{"type": "array", "items": c.schema(t.Elem())}
	case kind == reflect.Map:
		return object{"type": []string{"object", "null"}, "additionalProperties": c.schema(t.Elem())}
	}
	properties := object{}
	for _, f := range yamlfile.Fields(t) { // panics for a kind that a file cannot set
		property, owner := c.schema(f.Type), t
		if len(f.Index) > 1 {
			owner = t.Field(f.Index[0]).Type
		}
		if text := c.of(owner, f.Name); text != "" {
			property["description"] = text
		}
		properties[f.Key] = property
	}
	return object{"type": []string{"object", "null"}, "properties": properties, "additionalProperties": false}
}

func generateSchema() object {
	const reference = `\$\{.+\}`
	text := func(pattern string) object { return object{"type": "string", "pattern": pattern + "|" + reference} }
	schema := comments{}.schema(reflect.TypeFor[settings]())
	schema["$schema"], schema["title"] = "http://json-schema.org/draft-07/schema#", "Settle configuration"
	schema["patternProperties"] = object{"^x-": true}
	schema["definitions"] = object{
		"reference": object{"type": "string", "pattern": reference},
		"duration":  object{"anyOf": []object{{"const": 0}, text(`^([0-9.]+(ns|us|µs|ms|s|m|h))+$`)}},
		"size":      object{"anyOf": []object{{"type": "integer", "minimum": 0}, text(`^[0-9.]+ ?([kKmMgG][iI]?)?[bB]?$`)}},
		"count":     object{"anyOf": []object{{"type": "integer", "minimum": 0}, text(`^[0-9]+$`)}},
		"switch":    object{"anyOf": []object{{"type": "boolean"}, text(`^(true|false|yes|no|on|off)$`)}},
	}
	return schema
}

// withoutDescriptions lets a comment be reworded without failing the test.
func withoutDescriptions(schema []byte) []byte {
	return regexp.MustCompile(`(?m)^\s*"description": ".*\n|,$`).ReplaceAll(schema, nil)
}

func TestSchemaIsInStep(t *testing.T) {
	want := append(must(json.MarshalIndent(generateSchema(), "", "  ")), '\n')
	if *update {
		save(t, ".", "schema.json", string(want))
	}
	if !bytes.Equal(withoutDescriptions(must(os.ReadFile("schema.json"))), withoutDescriptions(want)) {
		t.Error("schema.json is stale; run go test ./config -run Schema -update")
	}
}

func validate(file string) error {
	var schema jsonschema.Schema
	var document any
	if err := json.Unmarshal(must(os.ReadFile("schema.json")), &schema); err != nil {
		return err
	}
	if err := yaml.Load([]byte(file), &document); err != nil {
		return err
	}
	return must(schema.Resolve(nil)).Validate(document)
}

func TestSchemaAndLoadAcceptTheExamplesAndTheManual(t *testing.T) {
	files := map[string]string{}
	for _, name := range must(filepath.Glob("../examples/*/settle.yaml")) {
		files[name] = string(must(os.ReadFile(name)))
	}
	ours := regexp.MustCompile(`(?m)^(broker|store|consumers|rabbitmq|kafka|servicebus|sql|redis):`)
	for _, page := range append(must(filepath.Glob("../docs/*.md")), "../README.md") {
		for _, block := range regexp.MustCompile("(?s)```yaml\n(.*?)```").FindAllStringSubmatch(string(must(os.ReadFile(page))), -1) {
			if ours.MatchString(block[1]) {
				files[page+":\n"+block[1]] = block[1]
			}
		}
	}
	if len(files) < 4 {
		t.Fatalf("found only %d files", len(files))
	}
	for name, file := range files {
		if _, err := yamlfile.Parse("block", []byte(file), &settings{}); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		if err := validate(file); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}

func TestSchemaAndLoadRefuseTheSameMistakes(t *testing.T) {
	for _, file := range []string{
		"brokr: x", "grace: 30", "grace: 1d", "provision: some", "kafka: {url: x}", "sql: {max_conns: -1}", "sql: {manual_schema: 2}",
		"consumers: {a: {window_bytes: lots}}", "consumers: [a]", "rabbitmq: {sources: {a: {binding_keys: x}}}",
	} {
		if _, err := Load(inFile(t, file)); err == nil {
			t.Errorf("Load takes %q", file)
		}
		if validate(file) == nil {
			t.Errorf("the schema takes %q", file)
		}
	}
}

func TestTheManualNamesEveryKey(t *testing.T) {
	page := string(must(os.ReadFile("../docs/configuration.md")))
	for _, key := range regexp.MustCompile(`(?m)^\s+"(\w+)": \{$`).FindAllStringSubmatch(string(must(json.MarshalIndent(generateSchema()["properties"], "", " "))), -1) {
		isKeyword := key[1] == "properties" || key[1] == "additionalProperties" || key[1] == "items"
		if !isKeyword && !regexp.MustCompile(`\b`+key[1]+"(:|`)").MatchString(page) {
			t.Errorf("docs/configuration.md lacks the key %s", key[1])
		}
	}
}
