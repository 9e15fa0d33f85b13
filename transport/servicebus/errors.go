package servicebus

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/Azure/azure-sdk-for-go/sdk/azcore"
	"github.com/Azure/azure-sdk-for-go/sdk/messaging/azservicebus"
	"github.com/Azure/go-amqp"
	"github.com/cenkalti/backoff/v4"

	"github.com/settle/settle/transport"
)

// A right is what an operation needs on an entity.
type right string

const (
	rightListen right = "Listen"
	rightSend   right = "Send"
	rightManage right = "Manage"
)

// explain names the entity, and the fix where there is one. It leaves nil alone.
func explain(err error, needs right, entity fmt.Stringer) error {
	switch {
	case err == nil:
		return nil
	case hasCode(err, azservicebus.CodeUnauthorizedAccess), hasStatus(err, http.StatusUnauthorized), hasStatus(err, http.StatusForbidden):
		return fmt.Errorf("servicebus: %s: %w; check the key or identity, and grant it %s: %w", entity, transport.ErrUnauthorized, needs, brief(err))
	case hasCode(err, azservicebus.CodeNotFound), hasCondition(err, amqp.ErrCondNotFound), hasStatus(err, http.StatusNotFound):
		return fmt.Errorf("servicebus: %s: %w; check the name, or create it with `settle provision`", entity, transport.ErrNotFound)
	case lockLost(err):
		return fmt.Errorf("servicebus: %s: %w", entity, transport.ErrLeaseLost)
	}
	return fmt.Errorf("servicebus: %s: %w", entity, brief(err))
}

// brief puts an admin error, which the SDK prints as a page, on one line.
func brief(err error) error {
	if response, ok := errors.AsType[*azcore.ResponseError](err); ok {
		return &adminError{status: response.StatusCode, detail: errorDetail(response.RawResponse)}
	}
	return err
}

// unusable reports whether err, from explain, is about the entity or rights and not the moment.
func unusable(err error) bool {
	return errors.Is(err, transport.ErrNotFound) || errors.Is(err, transport.ErrUnauthorized)
}

func hasCode(err error, code azservicebus.Code) bool {
	e, ok := errors.AsType[*azservicebus.Error](err)
	return ok && e.Code == code
}

func hasCondition(err error, condition amqp.ErrCond) bool {
	e, ok := errors.AsType[*amqp.Error](err)
	return ok && e.Condition == condition
}

func hasStatus(err error, status int) bool {
	e, ok := errors.AsType[*azcore.ResponseError](err)
	return ok && e.StatusCode == status
}

// notAllowed is, among others, the answer to a plain receiver on an entity that has sessions.
func notAllowed(err error) bool { return hasCondition(err, amqp.ErrCondNotAllowed) }

func lockLost(err error) bool {
	return hasCode(err, azservicebus.CodeLockLost) || hasCondition(err, "com.microsoft:message-lock-lost")
}

// inDoubt reports whether a settlement may have left its message locked.
func inDoubt(err error) bool { return err != nil && !lockLost(err) }

func sessionTaken(err error) bool { return hasCondition(err, "com.microsoft:session-cannot-be-locked") }

func tooLarge(err error) bool {
	return errors.Is(err, azservicebus.ErrMessageTooLarge) || hasCondition(err, amqp.ErrCondMessageSizeExceeded)
}

func throttled(err error) bool {
	var reply interface{ RPCCode() int }
	return hasCondition(err, "com.microsoft:server-busy") || errors.As(err, &reply) && reply.RPCCode() == http.StatusServiceUnavailable
}

// broken reports whether a new link or connection might fare better.
func broken(err error) bool {
	_, lost := errors.AsType[*connectionError](err)
	return lost || hasCode(err, azservicebus.CodeConnectionLost) || hasCode(err, azservicebus.CodeClosed) || hasCode(err, azservicebus.CodeTimeout)
}

// persist repeats op, for up to half a minute, while again says that its error is worth it.
func persist(ctx context.Context, again func(error) bool, op func() error) error {
	delays := backoff.NewExponentialBackOff(backoff.WithInitialInterval(100*time.Millisecond), backoff.WithMultiplier(2),
		backoff.WithMaxInterval(4*time.Second), backoff.WithMaxElapsedTime(30*time.Second))
	return backoff.Retry(func() error {
		err := op()
		if err != nil && !again(err) {
			return backoff.Permanent(err)
		}
		return err
	}, backoff.WithContext(delays, ctx))
}

// guarded turns a panic into an error. The SDK asserts the types of what the broker sends.
func guarded[T any](call func() (T, error)) (result T, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the SDK could not read the broker's answer: %v", cause)
		}
	}()
	return call()
}

// nudge wakes whoever waits on a channel with room for one.
func nudge(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}
