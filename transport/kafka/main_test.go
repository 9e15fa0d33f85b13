package kafka_test

import (
	"testing"

	"go.uber.org/goleak"

	"github.com/settle/settle/internal/testenv"
)

func TestMain(m *testing.M) {
	testenv.RunRole(testenv.Roles{"worker": runWorker})
	goleak.VerifyTestMain(m)
}
