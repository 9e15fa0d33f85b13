package console

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"
)

const policy = "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"

// guard refuses requests that another site could have caused: by a name that it
// points at this address, or by a form or script of its own.
func (c *Console) guard(next http.Handler) http.Handler {
	next = http.MaxBytesHandler(http.NewCrossOriginProtection().Handler(next), 1<<20)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h := w.Header()
		h.Set("Content-Security-Policy", policy)
		h.Set("X-Content-Type-Options", "nosniff")
		h.Set("Referrer-Policy", "same-origin")
		h.Set("Cache-Control", "no-store")
		if !c.knowsHost((&url.URL{Host: r.Host}).Hostname()) {
			http.Error(w, "This host name is not one of the console's. Add it with --host, or to Config.Hosts.", http.StatusMisdirectedRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func (c *Console) knowsHost(host string) bool {
	return strings.EqualFold(host, "localhost") || net.ParseIP(host).IsLoopback() ||
		slices.ContainsFunc(c.config.Hosts, func(known string) bool { return strings.EqualFold(known, host) })
}

// A request is one from an operator who is signed in.
type request struct {
	*http.Request
	// user is empty if the operator signed in with the token.
	user string
}

type action func(http.ResponseWriter, request) error

func (c *Console) signedIn(serve action) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if query := r.URL.Query(); c.config.Token != "" && query.Has("token") && r.Method == http.MethodGet {
			token := query.Get("token")
			query.Del("token")
			c.admit(w, r, token, pageAddress(r.URL.Path, query))
			return
		}
		user, ok := c.identify(r)
		var err error
		switch {
		case ok && r.ParseForm() != nil:
			err = badRequest("The address or the form is damaged.")
		case ok:
			err = serve(w, request{r, user})
		case c.config.Token == "":
			err = &problem{http.StatusForbidden, "Not allowed", "You are not signed in, or may not use this console."}
		default:
			c.askToken(w, pageAddress(r.URL.Path, r.URL.Query()), false)
		}
		if err != nil {
			c.fail(w, err)
		}
	})
}

func (c *Console) identify(r *http.Request) (user string, ok bool) {
	if c.config.Authenticate != nil {
		return c.config.Authenticate(r)
	}
	return "", slices.ContainsFunc(r.CookiesNamed(c.cookieName()), func(got *http.Cookie) bool {
		text, _, _ := strings.Cut(got.Value, ".")
		expiry, _ := strconv.ParseInt(text, 10, 64)
		return time.Now().Unix() < expiry && hmac.Equal([]byte(got.Value), []byte(c.session(expiry)))
	})
}

// sessionLife is how long a sign-in with the token lasts.
const sessionLife = 12 * time.Hour

// session signs a Unix time with the token, so that the cookie holds until then on every replica.
func (c *Console) session(expiry int64) string {
	text := strconv.FormatInt(expiry, 10)
	return text + "." + c.sign("session "+text)
}

// cookieName follows the token, since consoles on one host share cookies whatever their ports.
func (c *Console) cookieName() string { return "settle-" + c.sign("name")[:8] }

func (c *Console) sign(s string) string {
	mac := hmac.New(sha256.New, []byte(c.config.Token))
	mac.Write([]byte(s))
	return hex.EncodeToString(mac.Sum(nil))
}

func (c *Console) signIn(w http.ResponseWriter, r *http.Request) {
	page, rawQuery, _ := strings.Cut(r.PostFormValue("next"), "?")
	query, _ := url.ParseQuery(rawQuery)
	c.admit(w, r, strings.TrimSpace(r.PostFormValue("token")), pageAddress(page, query))
}

func (c *Console) admit(w http.ResponseWriter, r *http.Request, token, next string) {
	if c.config.Token == "" || !hmac.Equal([]byte(c.sign(token)), []byte(c.sign(c.config.Token))) {
		c.askToken(w, next, true)
		return
	}
	http.SetCookie(w, &http.Cookie{
		Name: c.cookieName(), Value: c.session(time.Now().Add(sessionLife).Unix()), MaxAge: int(sessionLife.Seconds()),
		HttpOnly: true, SameSite: http.SameSiteLaxMode, Secure: r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https",
	})
	redirect(w, next)
}

func (c *Console) askToken(w http.ResponseWriter, next string, wrong bool) {
	c.render(w, http.StatusUnauthorized, "signin", struct {
		frame
		Next  string
		Wrong bool
	}{frame{Title: "Sign in"}, next, wrong})
}

// pageAddress returns the relative address of one of the console's pages, or else of the overview.
func pageAddress(page string, query url.Values) string {
	page = strings.TrimPrefix(page, "/")
	if !slices.Contains([]string{"queue", "letter", "confirm", "job"}, page) {
		return "./"
	}
	return page + "?" + query.Encode()
}

// redirect keeps the address relative. [http.Redirect] would resolve it against a path that lacks the mount's prefix.
func redirect(w http.ResponseWriter, address string) {
	w.Header().Set("Location", address)
	w.WriteHeader(http.StatusSeeOther)
}
