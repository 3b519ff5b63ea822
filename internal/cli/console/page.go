package console

import (
	"bytes"
	"context"
	"html/template"
	"net/http"
	"net/url"
	"time"
	"unicode/utf8"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

const (
	callTimeout = 30 * time.Second
	// maxNameSize is that of a minion id, the longest name.
	maxNameSize = 255
)

var templates = template.Must(template.New("").Funcs(formats).ParseFS(files, "templates/*.html"))

// view is what the template of a page is given.
type view struct {
	Title string
	// Page is the name of the template, and is empty outside the session.
	Page string
	// Fleet is nil if the authority did not answer.
	Fleet *fleet
	// Edition is that of the status. The page fetches itself again while the authority's differs.
	Edition string
	// Content has a type of its own for each template.
	Content any
}

// filler gives a view its title and content.
type filler func(ctx context.Context, query url.Values, v *view) error

// page serves a template with what fill has found, or else says why it cannot.
func (c *Console) page(name string, fill filler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		ctx, cancel := context.WithTimeout(r.Context(), callTimeout)
		defer cancel()
		// The status comes first, so that no change falls between the page and its revision.
		v, err := c.newView(ctx, name)
		if err == nil {
			err = checkQuery(r.URL.Query())
		}
		if err == nil {
			err = fill(ctx, r.URL.Query(), &v)
		}
		if err != nil {
			renderProblem(w, v, err)
			return
		}
		render(w, http.StatusOK, name, v)
	})
}

// newView returns a usable view even with an error.
func (c *Console) newView(ctx context.Context, page string) (view, error) {
	status, err := c.admin.Status(ctx, &pb.StatusRequest{})
	v := view{Page: page, Edition: edition(status)}
	if err == nil {
		v.Fleet = &fleet{status}
	}
	return v, err
}

func checkQuery(query url.Values) error {
	for key := range query {
		if value := query.Get(key); len(value) > maxNameSize || !utf8.ValidString(value) {
			return errkind.Invalid.Errorf("a name or search must be UTF-8 text of at most %d bytes", maxNameSize)
		}
	}
	return nil
}

func renderProblem(w http.ResponseWriter, v view, err error) {
	var code int
	switch errkind.Of(err) {
	case errkind.Unavailable, errkind.Exhausted:
		code, v.Title = http.StatusServiceUnavailable, "The authority is not answering"
	case errkind.Unauthenticated, errkind.Forbidden:
		code, v.Title = http.StatusForbidden, "Not allowed"
	case errkind.NotFound:
		code, v.Title = http.StatusNotFound, "Not found"
	case errkind.Invalid, errkind.Conflict:
		code, v.Title = http.StatusBadRequest, "That cannot be shown"
	default:
		code, v.Title = http.StatusBadGateway, "The authority failed"
	}
	v.Content = err.Error()
	render(w, code, "problem", v)
}

// render never sends half a page, which could show a button without its warning.
func render(w http.ResponseWriter, code int, name string, v view) {
	var page bytes.Buffer
	if err := templates.ExecuteTemplate(&page, name, v); err != nil {
		http.Error(w, "This page could not be made: "+err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Type", "text/html; charset=utf-8")
	w.WriteHeader(code)
	_, _ = page.WriteTo(w)
}
