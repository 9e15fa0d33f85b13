package doctest

import (
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/fstest"
)

func TestGoCodeInTheDocsCompiles(t *testing.T) {
	root := repositoryRoot(t)
	if problems := vetBlocks(t, root, mustReadPages(t, os.DirFS(root))); problems != "" {
		t.Errorf("\n%s", problems)
	}
}

func TestLinksInTheDocsResolve(t *testing.T) {
	repo := os.DirFS(repositoryRoot(t))
	for _, problem := range brokenLinks(repo, mustReadPages(t, repo)) {
		t.Error(problem)
	}
}

func TestFaultyCodeIsReportedByPageAndLine(t *testing.T) {
	module := fstest.MapFS{
		"go.mod":               {Data: []byte("module example.com/m\n\ngo 1.26.0\n")},
		"log/log.go":           {Data: []byte("package log\n\nconst Ours = 1\n")},
		"internal/hidden/h.go": {Data: []byte("package hidden\n")},
	}
	root := t.TempDir()
	if err := os.CopyFS(root, module); err != nil {
		t.Fatal(err)
	}
	problems := vetBlocks(t, root, mustReadPages(t, markdown(map[string]string{
		"good.md": "~~~go\nimport tpl \"html/template\"\n\nvar bytes = struct{ N int }{log.Ours}\nvar _ tpl.HTML\n~~~\n" +
			"~~~go\nfunc f() { fmt.Println(bytes.N, tpl.HTML(\"\"), rand.N(3)) }\n~~~\n" +
			"~~~go\n// A whole file.\npackage main\n\nfunc f()    {}\nfunc main() { f() }\n~~~\n" +
			"~~~sh\nnot go\n~~~\n",
		"docs/types.md": "# Title\n\n- item\n\n  ~~~go\n  var a = 1\n\n\n\n  var b int = strings.ToUpper(\"\")\n  ~~~\n",
		"statement.md":  "\n~~~go\nx := 1\n~~~\n",
		"whole.md":      "~~~go\npackage main\n\nfunc main() { fmt.Println() }\n~~~\n",
		"vet.md":        "~~~go\nfunc f() { fmt.Printf(\"%d\", \"s\") }\n~~~\n",
	})))
	for _, want := range []string{"docs/types.md:10:", "statement.md:3:", "whole.md:4:", "vet.md:2:"} {
		if !strings.Contains(problems, want) {
			t.Errorf("nothing reported at %s in:\n%s", want, problems)
		}
	}
	if strings.Contains(problems, "good.md") || strings.Contains(problems, ".go:") {
		t.Errorf("sound code was reported:\n%s", problems)
	}
}

func TestBrokenLinksAreReportedByPageAndLine(t *testing.T) {
	repo := markdown(map[string]string{
		"README.md": "# Top\n[a](docs/a.md#the-run-method-explained) [b](docs/) [c](#top) [d](https://example.com/x)\n" +
			"[gone](docs/b.md)\n\n| x |\n|---|\n| [heading](docs/a.md#top) |\n\n`[code](nowhere)`\n",
		"docs/a.md": "## The `Run` method, explained\n## Twice\n## Twice\n[up](../README.md) [second](#twice-1)\n![picture](a.png)\n",
	})
	got := brokenLinks(repo, mustReadPages(t, repo))
	want := []string{
		"README.md:3: link to docs/b.md: file does not exist",
		"README.md:7: link to docs/a.md#top: docs/a.md has no such heading",
		"docs/a.md:5: link to a.png: file does not exist",
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %q\nwant %q", got, want)
	}
}

func markdown(pages map[string]string) fs.FS {
	repo := make(fstest.MapFS)
	for name, text := range pages {
		repo[name] = &fstest.MapFile{Data: []byte(text)}
	}
	return repo
}

func repositoryRoot(t *testing.T) string {
	t.Helper()
	root, err := filepath.Abs("../..")
	if err != nil {
		t.Fatal(err)
	}
	return root
}

func mustReadPages(t *testing.T, repo fs.FS) []page {
	t.Helper()
	pages, err := readPages(repo)
	if err != nil {
		t.Fatal(err)
	}
	return pages
}
