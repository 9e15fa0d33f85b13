// Package filter evaluates the SQL and correlation filters of subscriptions.
//
// Property values are a bool, int64, float64, string or time.Time. Nil stands both
// for null and for the unknown of three-valued logic.
package filter

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/settle/settle/transport/servicebus/servicebustest/internal/wire"
)

// A Filter reports whether a message matches. One that fails does not match.
type Filter func(*wire.Message) (bool, error)

// A property reads one property of a message; nil means that it is absent.
type property func(*wire.Message) wire.Value

// Correlation matches messages that have all the given system and application properties.
func Correlation(system map[string]*string, application map[string]any) (Filter, error) {
	var tests []expression
	for name, want := range system {
		p, err := systemProperty(name)
		if err != nil {
			return nil, err
		}
		tests = append(tests, binary("=", p.value, constant(*want)))
	}
	for name, want := range application {
		tests = append(tests, binary("=", userProperty(name).value, constant(want)))
	}
	if len(tests) == 0 {
		return nil, errors.New("a correlation filter needs at least one property")
	}
	all := tests[0]
	for _, test := range tests[1:] {
		all = binary("and", all, test)
	}
	return all.matches, nil
}

func systemProperty(name string) (property, error) {
	var field int
	switch strings.ToLower(name) {
	case "messageid":
		field = wire.MessageID
	case "correlationid":
		field = wire.CorrelationID
	case "to":
		field = wire.To
	case "replyto":
		field = wire.ReplyTo
	case "label", "subject":
		field = wire.Subject
	case "sessionid":
		field = wire.GroupID
	case "replytosessionid":
		field = wire.ReplyToGroupID
	case "contenttype":
		field = wire.ContentType
	case "partitionkey":
		return func(m *wire.Message) wire.Value { return m.Annotations.Get("x-opt-partition-key") }, nil
	default:
		return nil, fmt.Errorf("the system property %q is not modelled", name)
	}
	return func(m *wire.Message) wire.Value {
		if v := m.Properties.Fields()[field]; !v.IsNull() {
			return v
		}
		return nil
	}, nil
}

func userProperty(name string) property {
	return func(m *wire.Message) wire.Value {
		for key, value := range m.Application.Pairs() {
			if strings.EqualFold(key.Text(), name) {
				return value
			}
		}
		return nil
	}
}

func (p property) value(m *wire.Message) (any, error) { return p(m).Scalar(), nil }

type expression func(*wire.Message) (any, error)

func (e expression) matches(m *wire.Message) (bool, error) {
	v, err := e(m)
	return err == nil && v == true, err
}

func constant(v any) expression { return func(*wire.Message) (any, error) { return v, nil } }

func unary(operand expression, apply func(any) any) expression {
	return func(m *wire.Message) (any, error) {
		v, err := operand(m)
		return apply(v), err
	}
}

func not(operand expression) expression {
	return unary(operand, func(v any) any {
		if b, ok := v.(bool); ok {
			return !b
		}
		return nil
	})
}

func binary(op string, left, right expression) expression {
	logical, decisive := op == "and" || op == "or", op == "or"
	return func(m *wire.Message) (any, error) {
		a, err := left(m)
		if err != nil || logical && a == decisive {
			return a, err
		}
		b, err := right(m)
		switch {
		case err != nil:
			return nil, err
		case !logical:
			return operate(op, a, b)
		case b == decisive || a == !decisive && b == !decisive:
			return b, nil
		}
		return nil, nil
	}
}

// operate applies a comparison or arithmetic. Operands that do not go together give unknown.
func operate(op string, a, b any) (any, error) {
	switch x := a.(type) {
	case int64:
		switch y := b.(type) {
		case int64:
			if y == 0 && (op == "/" || op == "%") {
				return nil, errors.New("the filter divides by zero")
			}
			if op == "%" {
				return x % y, nil
			}
			return calculate(op, x, y), nil
		case float64:
			return calculate(op, float64(x), y), nil
		}
	case float64:
		switch y := b.(type) {
		case int64:
			return calculate(op, x, float64(y)), nil
		case float64:
			return calculate(op, x, y), nil
		}
	case string:
		if y, ok := b.(string); ok && op == "+" {
			return x + y, nil
		} else if ok {
			return compared(op, strings.Compare(x, y)), nil
		}
	case time.Time:
		if y, ok := b.(time.Time); ok {
			return compared(op, x.Compare(y)), nil
		}
	case bool:
		if y, ok := b.(bool); ok && (op == "=" || op == "<>" || op == "!=") {
			return (x == y) == (op == "="), nil
		}
	}
	return nil, nil
}

func calculate[T int64 | float64](op string, x, y T) any {
	switch op {
	case "+":
		return x + y
	case "-":
		return x - y
	case "*":
		return x * y
	case "/":
		return x / y
	}
	return compared(op, cmp.Compare(x, y))
}

func compared(op string, order int) any {
	switch op {
	case "=":
		return order == 0
	case "<>", "!=":
		return order != 0
	case "<":
		return order < 0
	case "<=":
		return order <= 0
	case ">":
		return order > 0
	case ">=":
		return order >= 0
	}
	return nil
}
