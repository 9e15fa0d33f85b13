// Package doctest holds the tests that keep the Markdown pages true: their Go
// code compiles and passes go vet, and their relative links resolve.
//
// A block marked "go" is either a whole file, compiled alone and as written, or
// top-level declarations. The declarations on one page share a package, so a block
// may use what another declares or imports. Missing imports are added from this
// module first, then from the libraries that it imports, then as goimports would.
// A block settles an ambiguous name with an import of its own.
package doctest
