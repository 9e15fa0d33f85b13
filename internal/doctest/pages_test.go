package doctest

import (
	"bytes"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"regexp"
	"strings"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/extension"
	"github.com/yuin/goldmark/text"
)

type page struct {
	path    string // from the repository's root, with slashes
	blocks  []excerpt
	links   []excerpt
	anchors map[string]bool
}

type excerpt struct {
	line int
	text string
}

// readPages parses every Markdown file. Listing each directory also makes go test
// drop its cached result when any Go file changes.
func readPages(repo fs.FS) ([]page, error) {
	var pages []page
	err := fs.WalkDir(repo, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && (entry.Name() == ".git" || entry.Name() == "node_modules" || entry.Name() == "testdata"):
			return fs.SkipDir
		case entry.IsDir() || path.Ext(name) != ".md":
			return nil
		}
		source, err := fs.ReadFile(repo, name)
		pages = append(pages, parsePage(name, source))
		return err
	})
	return pages, err
}

func parsePage(name string, source []byte) page {
	p := page{path: name, anchors: make(map[string]bool)}
	lineOf := func(n ast.Node) int { return 1 + bytes.Count(source[:max(n.Pos(), 0)], []byte("\n")) }
	document := goldmark.New(goldmark.WithExtensions(extension.Table)).Parser().Parse(text.NewReader(source))
	walk(document, func(n ast.Node) {
		switch n := n.(type) {
		case *ast.FencedCodeBlock:
			if strings.EqualFold(string(n.Language(source)), "go") {
				p.blocks = append(p.blocks, excerpt{lineOf(n) + 1, string(n.Lines().Value(source))})
			}
		case *ast.Link:
			p.links = append(p.links, excerpt{lineOf(n), string(n.Destination)})
		case *ast.Image:
			p.links = append(p.links, excerpt{lineOf(n), string(n.Destination)})
		case *ast.Heading:
			p.addAnchor(n, source)
		}
	})
	return p
}

func walk(root ast.Node, visit func(ast.Node)) {
	visit(root)
	for child := root.FirstChild(); child != nil; child = child.NextSibling() {
		walk(child, visit)
	}
}

var punctuation = regexp.MustCompile(`[^\pL\pN_ -]`)

// addAnchor records the name that GitHub gives the heading.
func (p page) addAnchor(heading ast.Node, source []byte) {
	var title strings.Builder
	walk(heading, func(n ast.Node) {
		if t, ok := n.(*ast.Text); ok {
			title.Write(t.Value(source))
		}
	})
	slug := strings.ReplaceAll(punctuation.ReplaceAllString(strings.ToLower(title.String()), ""), " ", "-")
	anchor := slug
	for i := 1; p.anchors[anchor]; i++ {
		anchor = fmt.Sprintf("%s-%d", slug, i)
	}
	p.anchors[anchor] = true
}

// brokenLinks describes each relative link to a missing file or heading.
func brokenLinks(repo fs.FS, pages []page) []string {
	anchors := make(map[string]map[string]bool)
	for _, p := range pages {
		anchors[p.path] = p.anchors
	}
	var broken []string
	for _, p := range pages {
		for _, link := range p.links {
			if err := checkLink(repo, anchors, p.path, link.text); err != nil {
				broken = append(broken, fmt.Sprintf("%s:%d: link to %s: %v", p.path, link.line, link.text, err))
			}
		}
	}
	return broken
}

func checkLink(repo fs.FS, anchors map[string]map[string]bool, from, link string) error {
	u, err := url.Parse(link)
	if err != nil || u.IsAbs() || u.Host != "" {
		return err
	}
	target := from
	if path.IsAbs(u.Path) {
		target = path.Join(".", u.Path)
	} else if u.Path != "" {
		target = path.Join(path.Dir(from), u.Path)
	}
	if _, err := fs.Stat(repo, target); err != nil {
		return os.ErrNotExist
	}
	if headings, isPage := anchors[target]; isPage && u.Fragment != "" && !headings[u.Fragment] {
		return fmt.Errorf("%s has no such heading", target)
	}
	return nil
}
