package doctest

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/tools/go/packages"
	"golang.org/x/tools/imports"
)

// vetBlocks returns what is wrong with the pages' Go code, or "" if nothing is.
// The code is built as a separate module, so it sees only what a user would.
func vetBlocks(t *testing.T, root string, pages []page) string {
	t.Helper()
	known := knownPackages(t, root)
	files := map[string]string{
		"go.mod":  "module docs\n\ngo 1.26.0\n",
		"go.work": fmt.Sprintf("go 1.26.0\n\nuse .\nuse %q\n", root),
		"docs.go": "package docs\n",
	}
	var problems strings.Builder
	for i, p := range pages {
		sources, err := pageSources(p, known)
		if err != nil {
			fmt.Fprintln(&problems, err)
		}
		for name, source := range sources {
			files[fmt.Sprintf("page%d/%s", i, name)] = source
		}
	}

	dir := t.TempDir()
	for name, content := range files {
		name = filepath.Join(dir, name)
		if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(name, []byte(content), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	vet := exec.CommandContext(t.Context(), "go", "vet", "-mod=readonly", "./...")
	vet.Dir = dir
	vet.Env = append(vet.Environ(), "GOWORK="+filepath.Join(dir, "go.work"))
	if out, err := vet.CombinedOutput(); err != nil {
		fmt.Fprintf(&problems, "%sgo vet: %v\n", out, err)
	}
	return problems.String()
}

// knownPackages maps names to import paths: those of the module's public packages,
// and then those of the libraries that it imports directly.
func knownPackages(t *testing.T, root string) map[string]string {
	t.Helper()
	mode := packages.NeedName | packages.NeedImports | packages.NeedDeps | packages.NeedModule
	loaded, err := packages.Load(&packages.Config{Context: t.Context(), Dir: root, Mode: mode}, "./...")
	if err != nil {
		t.Fatal(err)
	}
	candidates := slices.Clone(loaded)
	for _, pkg := range loaded {
		for _, imported := range slices.Sorted(maps.Keys(pkg.Imports)) {
			candidates = append(candidates, pkg.Imports[imported])
		}
	}
	known := make(map[string]string)
	for _, pkg := range candidates {
		public := pkg.Name != "main" && !strings.Contains(pkg.PkgPath+"/", "/internal/")
		if public && pkg.Module != nil && known[pkg.Name] == "" {
			known[pkg.Name] = pkg.PkgPath
		}
	}
	return known
}

const packageClause = "package page\n"

// pageSources turns a page's blocks into Go files whose line directives point
// back at the page.
func pageSources(p page, known map[string]string) (map[string]string, error) {
	known = maps.Clone(known)
	sources := make(map[string]string)
	declared := make(map[string]bool)
	type fragment struct {
		name, source string
		file         *ast.File
	}
	var fragments []fragment
	for _, block := range p.blocks {
		name := fmt.Sprintf("line%d", block.line)
		source := fmt.Sprintf("//line /%s:%d:1\n%s", p.path, block.line, block.text)
		if _, err := parser.ParseFile(token.NewFileSet(), "", source, parser.PackageClauseOnly); err == nil {
			sources[name+"/block.go"] = source
			continue
		}
		file, err := parser.ParseFile(token.NewFileSet(), "", packageClause+source, 0)
		if err != nil {
			return nil, fmt.Errorf("%w; a block must be a whole file or top-level declarations", err)
		}
		for name := range file.Scope.Objects {
			declared[name] = true
		}
		fragments = append(fragments, fragment{name + ".go", source, file})
	}
	for _, f := range fragments {
		header, err := missingImports(f.file, f.source, known, declared)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", p.path, err)
		}
		sources[f.name] = packageClause + header + f.source
	}
	return sources, nil
}

// missingImports returns the import declarations that a block lacks. It adds the
// block's own imports to known, for the blocks that follow.
func missingImports(file *ast.File, source string, known map[string]string, declared map[string]bool) (string, error) {
	own := make(map[string]bool)
	for _, spec := range file.Imports {
		name, importPath := importOf(spec)
		own[name], known[name] = true, importPath
	}
	var header strings.Builder
	add := func(name, importPath string) {
		if importPath != "" && !own[name] && !declared[name] {
			own[name] = true
			fmt.Fprintf(&header, "import %s %q\n", name, importPath)
		}
	}
	for _, ident := range file.Unresolved {
		add(ident.Name, known[ident.Name])
	}

	// goimports reformats, which would shift lines, so only its imports are kept.
	// Declaring the page's other names spares it a search for packages so called.
	siblings := "\nvar _, " + strings.Join(append(slices.Collect(maps.Keys(declared)), "_"), ", ") + " int\n"
	fixed, err := imports.Process("block.go", []byte(packageClause+header.String()+source+siblings), nil)
	if err != nil {
		return "", err
	}
	if file, err = parser.ParseFile(token.NewFileSet(), "", fixed, parser.ImportsOnly); err != nil {
		return "", err
	}
	for _, spec := range file.Imports {
		add(importOf(spec))
	}
	return header.String(), nil
}

// importOf returns an import's path and the name that such a path usually has.
func importOf(spec *ast.ImportSpec) (name, importPath string) {
	importPath, _ = strconv.Unquote(spec.Path.Value)
	if spec.Name != nil {
		return spec.Name.Name, importPath
	}
	name = path.Base(importPath)
	if _, err := strconv.Atoi(strings.TrimPrefix(name, "v")); err == nil {
		name = path.Base(path.Dir(importPath))
	}
	name, _, _ = strings.Cut(strings.TrimPrefix(name, "go-"), ".")
	return name, importPath
}
