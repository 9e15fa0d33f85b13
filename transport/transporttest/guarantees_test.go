package transporttest

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

func TestGuaranteesPageNamesTestsThatExist(t *testing.T) {
	read := func(name string) string {
		text, err := os.ReadFile(name)
		if err != nil {
			t.Fatal(err)
		}
		return string(text)
	}
	page := read("../../docs/guarantees.md")

	var inSuite []string
	for _, test := range tests() {
		if inSuite = append(inSuite, test.name); !strings.Contains(page, "`/"+test.name+"`") {
			t.Errorf("the page does not say what %s stands for", test.name)
		}
	}
	for _, m := range regexp.MustCompile("`/(\\w+)`").FindAllStringSubmatch(page, -1) {
		if !slices.Contains(inSuite, m[1]) {
			t.Errorf("the suite has no %s", m[0])
		}
	}
	for _, m := range regexp.MustCompile("`(\\w+)\\.(Test\\w+)").FindAllStringSubmatch(page, -1) {
		top, _ := filepath.Glob("../../" + m[1] + "/*_test.go")
		nested, _ := filepath.Glob("../../*/" + m[1] + "/*_test.go")
		if !slices.ContainsFunc(append(top, nested...), func(name string) bool { return strings.Contains(read(name), "func "+m[2]+"(") }) {
			t.Errorf("package %s has no %s", m[1], m[2])
		}
	}
}
