package saltapi

import (
	"context"
	"encoding/json"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/fleetpki/fleetpki/internal/base/flow"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/acl"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/lowstate"
	"github.com/fleetpki/fleetpki/internal/api/saltapi/upstream"
	"github.com/fleetpki/fleetpki/internal/authority"
	"github.com/fleetpki/fleetpki/keystore"
)

const (
	keyTag    = "salt/key"
	authTag   = "salt/auth"
	ownPrefix = "fleetpki/"
	certTag   = ownPrefix + "cert"
	// heartbeat is well below the minute after which proxies commonly drop an idle stream.
	heartbeat  = 15 * time.Second
	retryPause = time.Second
)

// stamp writes a time as Salt does in _stamp.
func stamp(t time.Time) string { return t.UTC().Format("2006-01-02T15:04:05.000000") }

// event is an event as Salt's bus has them.
type event struct {
	Tag  string
	Data object
	// Owner caused the event and always sees it. It may be nil.
	Owner *pb.Login
}

// message is an event ready to be sent, shared by all streams.
type message struct {
	tag      string
	json     []byte
	owner    *pb.Login
	audience audience
}

// hub hands events to streams. It is safe for concurrent use.
type hub struct {
	authority *authority.Authority
	heartbeat time.Duration
	// since begins as the revision at which the hub was made, so that run misses nothing by starting late.
	since   uint64
	stopped chan struct{}

	mu      sync.Mutex
	streams map[*stream]bool
}

// newHub returns a hub whose run must be called once. Its idle streams send something at each heartbeat.
func newHub(a *authority.Authority, heartbeat time.Duration) (*hub, error) {
	since, err := a.Feed().Revision(context.Background())
	return &hub{authority: a, heartbeat: heartbeat, since: since, stopped: make(chan struct{}), streams: map[*stream]bool{}}, err
}

// run publishes the authority's changes until ctx ends, and then ends every stream.
func (h *hub) run(ctx context.Context) {
	defer close(h.stopped)
	for failing := false; ; failing = true {
		err := h.authority.Feed().FollowChanges(ctx, h.since, func(revision uint64, change *pb.Change) error {
			for _, e := range eventsOf(change) {
				h.publish(e)
			}
			h.since, failing = revision, false
			return nil
		})
		// Returning would stop the authority, which must outlast an outage of its database.
		if !failing && ctx.Err() == nil {
			h.authority.Logger().Error("events of keys and certificates wait until the store can be read", "error", err)
		}
		if !flow.Sleep(ctx, retryPause) {
			return
		}
	}
}

// publish sends a stamped copy of an event, without its secrets. It never waits for a reader.
func (h *hub) publish(e event) {
	data := withoutSecrets(e.Data)
	if _, stamped := data["_stamp"]; !stamped {
		data["_stamp"] = stamp(time.Now())
	}
	if _, named := data["user"]; named && e.Owner != nil {
		data["user"] = e.Owner.GetName()
	}
	text, err := json.Marshal(struct {
		Tag  string `json:"tag"`
		Data object `json:"data"`
	}{e.Tag, data})
	if err != nil {
		h.authority.Logger().Error("an event cannot be encoded", "tag", e.Tag, "error", err)
		return
	}
	m := &message{e.Tag, text, e.Owner, audienceOf(e.Tag, data)}
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.streams {
		s.offer(m)
	}
}

// relay publishes an upstream's event, in the name of the user who started its job.
func (h *hub) relay(tag string, data object) {
	// salt/job/error holds the master's root key. What became of keys and
	// certificates is the authority's to say, and no master's or minion's.
	if strings.HasPrefix(tag, "salt/job/error") || tag == keyTag || strings.HasPrefix(tag, ownPrefix) {
		return
	}
	e := event{Tag: tag, Data: data}
	if jid := upstream.JobOf(tag); jid != "" {
		var err error
		if e.Owner, err = h.authority.Sessions().JobOwner(context.Background(), jid); err != nil {
			h.authority.Logger().Error("the owner of a job cannot be read", "jid", jid, "error", err)
		}
	}
	h.publish(e)
}

// recheck makes every stream ask its viewer now. Call it after a logout.
func (h *hub) recheck() {
	h.mu.Lock()
	defer h.mu.Unlock()
	for s := range h.streams {
		s.wakeUp()
	}
}

var keyActs = map[pb.Action]string{
	pb.Action_ACTION_ACCEPTED: "accept", pb.Action_ACTION_REJECTED: "reject",
	pb.Action_ACTION_REVOKED: "reject", pb.Action_ACTION_CLEANED: "delete",
}

var importActs = map[pb.State]string{pb.State_STATE_ACCEPTED: "accept", pb.State_STATE_REJECTED: "reject"}

var authActs = map[pb.State]string{pb.State_STATE_PENDING: "pend", pb.State_STATE_DENIED: "denied"}

var certActs = map[pb.Action]string{
	pb.Action_ACTION_REQUESTED: "request", pb.Action_ACTION_SIGNED: "sign", pb.Action_ACTION_RENEWED: "renew",
	pb.Action_ACTION_REJECTED: "reject", pb.Action_ACTION_REVOKED: "revoke", pb.Action_ACTION_CLEANED: "clean",
}

// eventsOf returns the events that Salt would fire for one entry of the change log.
func eventsOf(change *pb.Change) []event {
	keys := keysOf(change)
	var events []event
	for _, logged := range change.GetEvents() {
		var e event
		switch act := certActs[logged.GetAction()]; {
		case logged.GetKind() == pb.Kind_KIND_SALT:
			e = saltEvent(change, logged, keys[[2]string{logged.GetName(), logged.GetFingerprint()}])
		case logged.GetKind() == pb.Kind_KIND_PUPPET && act != "":
			e = event{Tag: certTag, Data: object{"act": act, "fingerprint": logged.GetFingerprint(), "serial": logged.GetSerial()}}
		}
		if e.Tag != "" {
			e.Data["id"], e.Data["_stamp"] = logged.GetName(), stamp(change.GetTime().AsTime())
			events = append(events, e)
		}
	}
	return events
}

// keysOf returns the keys as a change left them, by id and fingerprint.
func keysOf(change *pb.Change) map[[2]string]*pb.SaltKey {
	keys := map[[2]string]*pb.SaltKey{}
	for _, record := range change.GetRecords() {
		for _, key := range record.GetMinion().GetKeys() {
			keys[[2]string{record.GetMinion().GetId(), keystore.Fingerprint(key.GetText())}] = key
		}
	}
	return keys
}

func saltEvent(change *pb.Change, logged *pb.Event, key *pb.SaltKey) event {
	act := keyActs[logged.GetAction()]
	if logged.GetAction() == pb.Action_ACTION_IMPORTED {
		act = importActs[key.GetState()]
	}
	if act != "" {
		return event{Tag: keyTag, Data: object{"result": true, "act": act}}
	}
	// A known key is logged as offered again when one more master sees it. It then keeps its earlier time.
	isNew := logged.GetAction() == pb.Action_ACTION_OFFERED && key.GetSince().AsTime().Equal(change.GetTime().AsTime())
	if act = authActs[key.GetState()]; isNew && act != "" {
		return event{Tag: authTag, Data: object{"result": act == "pend", "act": act, "pub": key.GetText()}}
	}
	return event{}
}

// audience reports whether rules could fetch what an event holds.
type audience func(acl.Rights) bool

func mayCall(client lowstate.Client, anyOf ...string) audience {
	return func(rights acl.Rights) bool {
		return slices.ContainsFunc(anyOf, func(function string) bool { return rights.MayCall(client, function) })
	}
}

var (
	readsBus   = mayCall(lowstate.Runner, "state.event")
	listsKeys  = mayCall(lowstate.Wheel, "key.list_all", "key.list", "key.name_match", "key.finger", "key.print")
	printsKeys = mayCall(lowstate.Wheel, "key.print")
	listsJobs  = mayCall(lowstate.Runner, "jobs.list_jobs")
	looksUpJob = mayCall(lowstate.Runner, "jobs.list_job", "jobs.lookup_jid", "jobs.print_job")
)

// readsJobs needs the listing too: a look-up alone reaches only the jobs whose jid one was told.
func readsJobs(rights acl.Rights) bool { return listsJobs(rights) && looksUpJob(rights) }

func audienceOf(tag string, data object) audience {
	switch {
	case tag == keyTag, tag == certTag:
		return listsKeys
	case tag == authTag:
		return printsKeys
	case strings.HasPrefix(tag, "salt/wheel/"):
		function, _ := data["fun"].(string)
		if name, ok := strings.CutPrefix(function, "wheel."); ok {
			return mayCall(lowstate.Wheel, name)
		}
	case upstream.JobOf(tag) != "", tag == upstream.HookTag, strings.HasPrefix(tag, upstream.HookTag+"/"):
		// Hooks are there to start jobs, whose arguments then show what they carried.
		return readsJobs
	}
	return readsBus
}

func (m *message) isFor(u user) bool {
	return sameUser(m.owner, u.login) || m.audience(u.rights) || readsBus(u.rights)
}

func sameUser(a, b *pb.Login) bool {
	return a != nil && a.GetEauth() == b.GetEauth() && a.GetName() == b.GetName()
}

const redacted = "REDACTED"

var (
	secretName = regexp.MustCompile(`(?i)^(?:priv|tok|aes|x-hub-signature.*|webhook-signature)$|` +
		`(?:token|password|passwd|passphrase|secret|authorization|cookie|(?:private|secret|api)[-_]?key)$`)
	privateKey = regexp.MustCompile(`(?s)-----BEGIN [A-Z ]*PRIVATE KEY.*?(?:-----END [A-Z ]*-----|$)`)
	keyword    = regexp.MustCompile(`^([\w-]+)=`)
)

// isSecret reports whether a field or header of this name holds a credential.
func isSecret(name string) bool { return secretName.MatchString(name) }

// withoutSecrets returns a copy of an event's data that is safe to show.
func withoutSecrets(data object) object {
	var all, post stripper
	clean := all.object(data)
	// A hook's raw body repeats whatever was taken out of its decoded one.
	if post.value(data["post"]); post.found && clean["body"] != nil {
		clean["body"] = redacted
	}
	// These runners take session tokens by position, where no name gives them away.
	if function, _ := data["fun"].(string); strings.HasPrefix(function, "runner.auth.") {
		delete(clean, "fun_args")
	}
	return clean
}

// stripper copies values without their secrets, and notes whether it found any.
type stripper struct{ found bool }

func (s *stripper) object(fields object) object {
	clean := make(object, len(fields)+1)
	for name, value := range fields {
		if isSecret(name) {
			s.found = true
		} else {
			clean[name] = s.value(value)
		}
	}
	return clean
}

func (s *stripper) value(value lowstate.Value) lowstate.Value {
	switch value := value.(type) {
	case object:
		return s.object(value)
	case string:
		return s.text(value)
	}
	return lowstate.WithMembers(value, s.value)
}

func (s *stripper) text(text string) string {
	clean := text
	if strings.Contains(text, "PRIVATE KEY") {
		clean = privateKey.ReplaceAllLiteralString(text, redacted)
	}
	if word := keyword.FindStringSubmatch(text); word != nil && isSecret(word[1]) {
		clean = word[0] + redacted
	}
	s.found = s.found || clean != text
	return clean
}
