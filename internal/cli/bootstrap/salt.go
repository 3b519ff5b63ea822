package bootstrap

import (
	"context"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"google.golang.org/protobuf/encoding/protojson"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/ca"
	"github.com/fleetpki/fleetpki/internal/api/puppetapi"
	"github.com/fleetpki/fleetpki/internal/base/display"
	"github.com/fleetpki/fleetpki/internal/base/glob"
	"github.com/fleetpki/fleetpki/internal/link/peerid"
	"github.com/fleetpki/fleetpki/internal/link/token"
	"github.com/fleetpki/fleetpki/keystore"
)

// Salt has the host's key accepted, and fills its pki_dir.
func Salt(ctx context.Context, o Options) (Result, error) {
	s, err := connect(ctx, o, nil)
	if err != nil {
		return Result{}, err
	}
	dir := &files{options: o}
	key, err := dir.minionKey()
	if err != nil {
		return Result{}, err
	}
	if err := s.enrolMinion(ctx, key); err != nil {
		return Result{}, err
	}
	signing, err := s.masterSignKey(ctx)
	if err != nil {
		return Result{}, err
	}
	if signing != nil {
		_, err = dir.putPublicKey("master_sign.pub", signing)
	} else {
		dir.result.MasterKey, err = s.pinMaster(ctx, dir)
	}
	if err != nil {
		return Result{}, err
	}
	dir.result.Fingerprint, dir.result.MasterSigning = keystore.Fingerprint(key.Text), signing != nil
	return dir.result, nil
}

// minionKey sees to minion.pem and minion.pub, and returns the latter.
func (f *files) minionKey() (keystore.Key, error) {
	if err := f.mkdir(".", 0o700); err != nil {
		return keystore.Key{}, err
	}
	private, err := f.key("minion.pem", 0o400, "")
	if err != nil {
		return keystore.Key{}, err
	}
	public, ok := private.Public().(*rsa.PublicKey)
	if !ok {
		return keystore.Key{}, fmt.Errorf("%s is not an RSA key, and Salt takes no other; move it away to get a new one", f.path("minion.pem"))
	}
	return f.putPublicKey("minion.pub", public)
}

// putPublicKey keeps a file that spells the key in any way that Salt reads, since masters compare text.
func (f *files) putPublicKey(name string, public *rsa.PublicKey) (keystore.Key, error) {
	if held, err := keystore.ParseKey(f.read(name)); err == nil && held.Public().Equal(public) && held.Warning() == "" {
		return held, nil
	}
	text, err := keystore.PublicText(public)
	if err != nil {
		return keystore.Key{}, err
	}
	key, err := keystore.ParseKey([]byte(text))
	if err != nil {
		return key, err
	}
	return key, f.put(name, []byte(text))
}

func (s *server) enrolMinion(ctx context.Context, key keystore.Key) error {
	request := &pb.EnrolMinionRequest{Id: s.Name, PublicKey: key.Text}
	publicKey, err := x509.MarshalPKIXPublicKey(key.Public())
	if err != nil {
		return err
	}
	claim := token.SaltClaim(s.Name, publicKey)
	if s.Token != nil {
		request.Proof = s.Token.Prove(claim)
	}
	for {
		state, err := s.offer(ctx, request, claim)
		if err != nil {
			return err
		}
		fix := fmt.Sprintf("use a token made with --replace, or have an admin run `%s`", s.adminCommand("clean", "--kind", "salt"))
		switch state {
		case pb.State_STATE_ACCEPTED:
			return nil
		case pb.State_STATE_PENDING:
			err = s.wait(ctx, s.awaited(s.adminCommand("accept", "--fingerprint", keystore.Fingerprint(key.Text))), 0)
		case pb.State_STATE_REJECTED:
			err = fmt.Errorf("an admin rejected or revoked the key of %s; to enrol again, %s", display.Name(s.Name), fix)
		case pb.State_STATE_DENIED:
			err = fmt.Errorf("the key is denied, as another key holds the id %s; if the host was rebuilt, %s", display.Name(s.Name), fix)
		default:
			err = fmt.Errorf("the server gave the key the unknown state %s; upgrade fleetpki on this host", state)
		}
		if err != nil {
			return err
		}
	}
}

func (s *server) adminCommand(words ...string) string {
	return "fleetpki " + display.Shell(display.EndingIn(glob.Escape(s.Name), words...)...)
}

func (s *server) offer(ctx context.Context, request *pb.EnrolMinionRequest, claim token.Claim) (pb.State, error) {
	r, err := s.call(ctx, http.MethodPost, puppetapi.MinionKeyPath, func() (_ []byte, err error) {
		if s.IdentityCommand != "" {
			if request.Identity, err = s.identity(ctx, claim); err != nil {
				return nil, err
			}
		}
		return protojson.Marshal(request)
	})
	switch {
	case err != nil:
		return 0, err
	case r.status == http.StatusBadRequest, r.status == http.StatusConflict:
		return 0, fmt.Errorf("the key was refused: %s", r.text())
	}
	response := &pb.EnrolMinionResponse{}
	if r.status != http.StatusOK || (protojson.UnmarshalOptions{DiscardUnknown: true}).Unmarshal(r.body, response) != nil {
		return 0, r.unexpected()
	}
	return response.GetState(), nil
}

// masterSignKey returns nil if the fleet signs no master's key.
func (s *server) masterSignKey(ctx context.Context) (*rsa.PublicKey, error) {
	body, found, err := s.get(ctx, puppetapi.MasterSignPath)
	if !found {
		return nil, err
	}
	return s.verifyEndorsement(ctx, body, peerid.MasterSign(), "master_sign.pub")
}

// pinMaster writes the key of the fleet's only master where a minion keeps that of the
// first master that it met, and returns its fingerprint. That is empty if there is no such key.
func (s *server) pinMaster(ctx context.Context, dir *files) (string, error) {
	const file = "minion_master.pub"
	body, found, err := s.get(ctx, puppetapi.MasterKeyPath, http.StatusForbidden)
	if !found {
		return "", err
	}
	_, text := pem.Decode(body)
	endorsed, err := s.verifyEndorsement(ctx, body[:len(body)-len(text)], peerid.SaltMaster(), file)
	if err != nil {
		return "", err
	}
	key, err := keystore.ParseKey(text)
	if err != nil || !key.Public().Equal(endorsed) {
		return "", fmt.Errorf("the key that %s serves for %s is not that of its certificate; use another server, and have this one looked at", s.Server, file)
	}
	// The minion writes the master's text without a final newline.
	if held := dir.read(file); !slices.Equal(strings.Fields(string(held)), strings.Fields(key.Text)) {
		err = dir.put(file, text)
	}
	return keystore.Fingerprint(key.Text), err
}

// verifyEndorsement returns the key of a certificate that the CA issued for a purpose.
func (s *server) verifyEndorsement(ctx context.Context, text []byte, purpose *url.URL, file string) (*rsa.PublicKey, error) {
	// The chain and the CRLs may have moved on during the wait.
	if err := s.fetchTrust(ctx, s.trust.orderedCRLs()); err != nil {
		return nil, err
	}
	key, err := s.trust.endorsedKey(text, purpose)
	if err != nil {
		return nil, fmt.Errorf("the certificate that %s serves for %s %w; try again in a minute, or use another server and have this one looked at", s.Server, file, err)
	}
	return key, nil
}

func (t *trust) endorsedKey(text []byte, purpose *url.URL) (*rsa.PublicKey, error) {
	certs, err := ca.ParseCertificates(text)
	if err != nil {
		return nil, fmt.Errorf("cannot be read (%w)", err)
	}
	if err := t.verify(certs[0], x509.ExtKeyUsageAny); err != nil {
		return nil, err
	}
	key, isRSA := certs[0].PublicKey.(*rsa.PublicKey)
	if !isRSA || !peerid.Has(certs[0], purpose) {
		return nil, errors.New("was not issued for that purpose")
	}
	return key, nil
}
