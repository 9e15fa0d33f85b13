package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"strconv"
	"time"

	"github.com/settle/settle/handler"
)

// post calls the mail API, and turns its answer into what should become of the message.
func post(ctx context.Context, api, token string, e email) error {
	body, err := json.Marshal(e)
	if err != nil {
		return err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, api+"/send", bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Idempotency-Key", token)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err // a refused connection counts as an outage by itself
	}
	defer response.Body.Close()
	if response.StatusCode/100 == 2 {
		return nil
	}

	err = fmt.Errorf("the mail API answered %s", response.Status)
	switch response.StatusCode {
	case http.StatusTooManyRequests:
		seconds, _ := strconv.Atoi(response.Header.Get("Retry-After"))
		return handler.Throttled(time.Duration(max(seconds, 1))*time.Second, err)
	case http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return handler.Unavailable(err)
	case http.StatusUnprocessableEntity:
		return handler.Permanent("Undeliverable", err)
	default:
		return err
	}
}
