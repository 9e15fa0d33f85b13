package sqlstore

import (
	"errors"
	"regexp"
	"strings"

	"github.com/settle/settle/idempotency/internal/inbox"
)

// A Fault is what an error from a database means.
type Fault int

const (
	// Unanswered is an error that does not come from the database.
	Unanswered Fault = iota
	// Rejected means that the statement or its data is wrong.
	Rejected
	// Contended means that another transaction was in the way.
	Contended
	// Down means that the database is stopping, starting, read-only or full.
	Down
)

// FaultOf reads the code in err. It knows the drivers' errors by their shape, so
// as to link none of them.
func (d Dialect) FaultOf(err error) Fault {
	switch d {
	case Postgres:
		return postgresFault(SQLState(err))
	case MySQL:
		return mysqlFault(err)
	default:
		return sqliteFault(err)
	}
}

// StartError is for a failure to connect. It is an outage unless the database
// answered with a refusal, such as for a wrong password.
func (d Dialect) StartError(err error) error {
	if d.FaultOf(err) == Rejected {
		return err
	}
	return inbox.Outage(err)
}

// SQLState returns the code of a PostgreSQL error, or "".
func SQLState(err error) string {
	var coded interface{ SQLState() string }
	if errors.As(err, &coded) {
		return coded.SQLState()
	}
	return ""
}

func postgresFault(code string) Fault {
	switch code {
	case "":
		return Unanswered
	case "40001", "40P01", "55P03": // serialization failure, deadlock, lock timeout
		return Contended
	case "25006", "53100", "53300": // read-only, disk full, too many connections
		return Down
	}
	for _, class := range [...]string{"08", "57P", "58"} { // connection, shutdown, I/O
		if strings.HasPrefix(code, class) {
			return Down
		}
	}
	return Rejected
}

// The MySQL driver's error has no method that gives its number.
var mysqlNumber = regexp.MustCompile(`\bError (\d{4})(?: \(\w{5}\))?: `)

func mysqlFault(err error) Fault {
	match := mysqlNumber.FindStringSubmatch(err.Error())
	if match == nil {
		return Unanswered
	}
	switch match[1] {
	case "1205", "1213": // lock timeout, deadlock
		return Contended
	case "1290", "1792", "1836", // read-only
		"1021", "1114", "1040", // disk full, table full, too many connections
		"1047", "1053", "1180", "1927", "4031": // node not ready, shutdown, failed commit, disconnected
		return Down
	}
	return Rejected
}

// sqliteCode returns the extended code of a SQLite error, or 0.
func sqliteCode(err error) int {
	var coded interface{ Code() int }
	if errors.As(err, &coded) {
		return coded.Code()
	}
	return 0
}

// commitRefused reports whether err comes from SQLite's commit hook.
func commitRefused(err error) bool { return sqliteCode(err) == 531 }

func sqliteFault(err error) Fault {
	switch sqliteCode(err) & 0xff {
	case 0:
		return Unanswered
	case 5, 8, 10, 11, 13, 14: // the whole file is busy, read-only, unreadable, corrupt, full or missing
		return Down
	}
	return Rejected
}
