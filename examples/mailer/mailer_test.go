package main

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

func TestAnAcceptedEmailIsNotSentAgain(t *testing.T) {
	for _, status := range []int{http.StatusOK, http.StatusCreated, http.StatusAccepted, http.StatusNoContent} {
		api := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(status) }))
		if err := post(t.Context(), api.URL, "token", email{}); err != nil {
			t.Error(err)
		}
		api.Close()
	}
}

func TestAMissingAPIFailsAtStart(t *testing.T) {
	t.Setenv("MAIL_API", "")
	t.Setenv("MYSQL_DSN", "not a DSN")
	if err := run(t.Context()); err == nil || !strings.Contains(err.Error(), "MAIL_API") {
		t.Errorf("got %v", err)
	}
}
