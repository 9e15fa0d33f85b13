package filter

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

const maxSQLLength = 1024

// sqlToken matches a string, a quoted or delimited name, a number, a word or an operator.
var sqlToken = regexp.MustCompile(`'(?:[^']|'')*'|"(?:[^"]|"")*"|\[(?:[^\]]|\]\])*\]|\d+(?:\.\d*)?(?:[eE][+-]?\d+)?|@?[\pL_][\pL\d_]*|<>|!=|<=|>=|\S`)

var sqlWord = regexp.MustCompile(`^[\pL_]`)

// SQL compiles a SQL filter. The names of parameters start with @.
func SQL(text string, parameters map[string]any) (Filter, error) {
	if n := utf8.RuneCountInString(text); n > maxSQLLength {
		return nil, fmt.Errorf("the SQL filter has %d characters; the limit is %d", n, maxSQLLength)
	}
	p := &parser{tokens: sqlToken.FindAllString(text, -1), parameters: parameters}
	e := p.disjunction()
	if len(p.tokens) > 0 {
		p.fail("unexpected %q", p.tokens[0])
	}
	if p.err != nil {
		return nil, fmt.Errorf("SQL filter %q: %w", text, p.err)
	}
	return e.matches, nil
}

// A parser keeps its first error and then sees no more tokens, which ends every rule.
type parser struct {
	tokens     []string
	parameters map[string]any
	err        error
}

func (p *parser) fail(format string, args ...any) {
	if p.err == nil {
		p.err = fmt.Errorf(format, args...)
	}
	p.tokens = nil
}

func (p *parser) peek(ahead int) string {
	if ahead >= len(p.tokens) {
		return ""
	}
	return strings.ToLower(p.tokens[ahead])
}

func (p *parser) next() string {
	if len(p.tokens) == 0 {
		p.fail("it ends too soon")
		return ""
	}
	token := p.tokens[0]
	p.tokens = p.tokens[1:]
	return token
}

func (p *parser) accept(token string) bool {
	if p.peek(0) != token {
		return false
	}
	p.next()
	return true
}

func (p *parser) expect(token string) {
	if !p.accept(token) {
		p.fail("expected %q", token)
	}
}

// chain parses operands joined by left-associative operators.
func (p *parser) chain(operand func() expression, operators ...string) expression {
	e := operand()
	for slices.Contains(operators, p.peek(0)) {
		op := strings.ToLower(p.next())
		e = binary(op, e, operand())
	}
	return e
}

func (p *parser) disjunction() expression { return p.chain(p.conjunction, "or") }
func (p *parser) conjunction() expression { return p.chain(p.negation, "and") }
func (p *parser) sum() expression         { return p.chain(p.product, "+", "-") }
func (p *parser) product() expression     { return p.chain(p.operand, "*", "/", "%") }

func (p *parser) negation() expression {
	if p.accept("not") {
		return not(p.negation())
	}
	e := p.chain(p.sum, "=", "<>", "!=", "<", "<=", ">", ">=")
	is := p.accept("is")
	negated := p.accept("not")
	switch {
	case is:
		p.expect("null")
		e = unary(e, func(v any) any { return v == nil })
	case p.accept("in"):
		e = p.in(e)
	case p.accept("like"):
		e = p.like(e)
	case negated:
		p.fail("expected IN or LIKE after NOT")
	}
	if negated {
		return not(e)
	}
	return e
}

func (p *parser) in(subject expression) expression {
	p.expect("(")
	var choices []expression
	for more := true; more; more = p.accept(",") {
		choices = append(choices, p.sum())
	}
	p.expect(")")
	return func(m *wire.Message) (any, error) {
		v, err := subject(m)
		if err != nil || v == nil {
			return nil, err
		}
		for _, choice := range choices {
			if match, err := binary("=", constant(v), choice).matches(m); match || err != nil {
				return match, err
			}
		}
		return false, nil
	}
}

func (p *parser) like(subject expression) expression {
	pattern, escape := p.text(), ""
	if p.accept("escape") {
		if escape = p.text(); utf8.RuneCountInString(escape) != 1 {
			p.fail("ESCAPE takes one character")
		}
	}
	var source strings.Builder
	escaped := false
	for _, r := range pattern {
		switch c := string(r); {
		case !escaped && c == escape:
			escaped = true
		case !escaped && c == "%":
			source.WriteString(".*")
		case !escaped && c == "_":
			source.WriteString(".")
		default:
			source.WriteString(regexp.QuoteMeta(c))
			escaped = false
		}
	}
	re, err := regexp.Compile("(?s)^" + source.String() + "$")
	if err != nil || escaped {
		p.fail("%q is not a valid pattern", pattern)
	}
	return unary(subject, func(v any) any {
		if s, ok := v.(string); ok {
			return re.MatchString(s)
		}
		return nil
	})
}

// text parses a string constant or a parameter that holds one.
func (p *parser) text() string {
	token := p.next()
	if s, ok := p.parameters[token].(string); ok {
		return s
	}
	s, ok := unquote(token, "'", "'")
	if !ok {
		p.fail("expected a string, not %q", token)
	}
	return s
}

func (p *parser) operand() expression {
	switch token := p.peek(0); {
	case p.accept("("):
		e := p.disjunction()
		p.expect(")")
		return e
	case token == "-" || token == "+":
		return binary(p.next(), constant(int64(0)), p.operand())
	case p.accept("true"), p.accept("false"):
		return constant(token == "true")
	case p.accept("null"):
		return constant(nil)
	case p.accept("exists"):
		p.expect("(")
		read := p.property()
		p.expect(")")
		return func(m *wire.Message) (any, error) { return read(m) != nil, nil }
	case strings.HasPrefix(token, "'"):
		return constant(p.text())
	case strings.HasPrefix(token, "@"):
		v, ok := p.parameters[p.next()]
		if !ok {
			p.fail("the parameter %s has no value", token)
		}
		return constant(v)
	case token != "" && token[0] >= '0' && token[0] <= '9':
		return p.number()
	case p.peek(1) == "(":
		p.fail("the function %q is not modelled", token)
	}
	return p.property().value
}

func (p *parser) number() expression {
	token := p.next()
	if n, err := strconv.ParseInt(token, 10, 64); err == nil {
		return constant(n)
	}
	f, err := strconv.ParseFloat(token, 64)
	if err != nil {
		p.fail("the number %s is out of range", token)
	}
	return constant(f)
}

func (p *parser) property() property {
	scope := "user"
	if p.peek(1) == "." {
		scope = strings.ToLower(p.next())
		p.next()
	}
	name := p.name()
	if scope == "user" {
		return userProperty(name)
	}
	read, err := systemProperty(name)
	if scope != "sys" {
		p.fail("the scope %q is neither sys nor user", scope)
	} else if err != nil {
		p.fail("%w", err)
	}
	return read
}

func (p *parser) name() string {
	token := p.next()
	if name, ok := unquote(token, "[", "]"); ok {
		return name
	}
	if name, ok := unquote(token, `"`, `"`); ok {
		return name
	}
	reserved := slices.Contains([]string{"and", "or", "not", "is", "in", "like", "escape"}, strings.ToLower(token))
	if reserved || !sqlWord.MatchString(token) {
		p.fail("unexpected %q", token)
	}
	return token
}

func unquote(token, opening, closing string) (string, bool) {
	if len(token) < 2 || !strings.HasPrefix(token, opening) {
		return "", false
	}
	return strings.ReplaceAll(token[1:len(token)-1], closing+closing, closing), true
}
