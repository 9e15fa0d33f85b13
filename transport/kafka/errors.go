package kafka

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/settle/settle/transport"
)

var errClosed = errors.New("the transport is closed")

// requestTimeout bounds a request that nobody else puts a deadline on.
const requestTimeout = 10 * time.Second

func isAny(err error, targets ...error) bool {
	return slices.ContainsFunc(targets, func(target error) bool { return errors.Is(err, target) })
}

func isMissing(err error) bool {
	return isAny(err, kerr.UnknownTopicOrPartition, kerr.UnknownTopicID, kerr.InconsistentTopicID)
}

func isDenied(err error) bool {
	return isAny(err, kerr.TopicAuthorizationFailed, kerr.GroupAuthorizationFailed, kerr.ClusterAuthorizationFailed,
		kerr.SaslAuthenticationFailed, kerr.UnsupportedSaslMechanism)
}

func isTooLarge(err error) bool { return isAny(err, kerr.MessageTooLarge, kerr.RecordListTooLarge) }

// isRebalancing reports whether a request crossed a change in the group, and will work when repeated.
func isRebalancing(err error) bool {
	return isAny(err, kerr.RebalanceInProgress, kerr.IllegalGeneration, kerr.StaleMemberEpoch, kerr.UnstableOffsetCommit)
}

func isEvicted(err error) bool {
	return isAny(err, kerr.UnknownMemberID, kerr.FencedInstanceID, kerr.FencedMemberEpoch, kerr.GroupIDNotFound)
}

// classify adds the cause that the transport contract has for err, if it has one.
func classify(err error) error {
	switch {
	case isAny(err, transport.ErrNotFound, transport.ErrUnauthorized):
	case isMissing(err):
		return fmt.Errorf("%w: %w", transport.ErrNotFound, err)
	case isDenied(err):
		return fmt.Errorf("%w: %w", transport.ErrUnauthorized, err)
	}
	return err
}

// named puts a topic's or a group's name, and the right that was needed, on err.
func named(kind, name, right string, err error) error {
	switch {
	case err == nil:
		return nil
	case isAny(err, kerr.TopicAuthorizationFailed, kerr.GroupAuthorizationFailed):
		return fmt.Errorf("%s %q needs the right %s: %w", kind, name, right, classify(err))
	}
	return fmt.Errorf("%s %q: %w", kind, name, classify(err))
}

// persist repeats try while its error is transient. When ctx ends it returns the last error.
func persist(ctx context.Context, transient func(error) bool, try func() error) error {
	var last error
	pauses := backoff.NewExponentialBackOff(
		backoff.WithInitialInterval(10*time.Millisecond), backoff.WithMaxInterval(500*time.Millisecond), backoff.WithMaxElapsedTime(0))
	_ = backoff.Retry(func() error {
		if last = try(); last != nil && !transient(last) {
			return backoff.Permanent(last)
		}
		return last
	}, backoff.WithContext(pauses, ctx))
	return last
}
