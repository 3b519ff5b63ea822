package login

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
	"google.golang.org/protobuf/types/known/timestamppb"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/authority/identity"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
)

// Identities are those of the authority's policy.
type Identities interface {
	Identities(ctx context.Context) ([]identity.Issuer, error)
	VerifyUser(ctx context.Context, issuers []identity.Issuer, jwt string) (*identity.Verified, error)
}

// jwtBackend takes a JWT as the password. The user's name and groups come from its claims, whatever name was typed.
type jwtBackend struct {
	identities Identities
	identity   string
	// nameClaim and groupsClaim are paths. Without the first, the name is the JWT's email, or else its sub.
	nameClaim, groupsClaim []string
}

// isJWTBackend allows a backend for each identity, so that one issuer's users and groups are never taken for another's.
func isJWTBackend(name string) bool { return name == "jwt" || strings.HasPrefix(name, "jwt-") }

func openJWT(s settings, identities Identities) (*jwtBackend, error) {
	b := &jwtBackend{identities: identities, groupsClaim: []string{"groups"}}
	if err := s.read(fields{"identity": text(&b.identity), "name_claim": claimPath(&b.nameClaim), "groups_claim": claimPath(&b.groupsClaim)}); err != nil {
		return nil, err
	}
	if b.identity == "" {
		return nil, errors.New("set ^identity to the name of one under identities in the policy")
	}
	return b, nil
}

func claimPath(to *[]string) func(*yaml.Node) error {
	return func(node *yaml.Node) error {
		if node.Kind == yaml.ScalarNode {
			*to = []string{node.Value}
		} else if node.Decode(to) != nil {
			*to = nil
		}
		if len(*to) == 0 || slices.Contains(*to, "") {
			return errors.New("write a claim's name, or for a nested one the list of names that leads to it")
		}
		return nil
	}
}

// issuer returns the identity as the policy has it now, and a stamp that changes with whatever a login rests on.
func (b *jwtBackend) issuer(ctx context.Context) (issuer identity.Issuer, stamp string, err error) {
	issuers, err := b.identities.Identities(ctx)
	if err != nil {
		return issuer, "", err
	}
	i := slices.IndexFunc(issuers, func(issuer identity.Issuer) bool { return issuer.Name == b.identity })
	if i < 0 {
		return issuer, "", errkind.Unauthenticated.Errorf("the policy has no identity %q; add it there, or correct ^identity", b.identity)
	}
	return issuers[i], fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", issuers[i], b.nameClaim, b.groupsClaim))), nil
}

func (b *jwtBackend) check(ctx context.Context, a attempt) (*pb.Login, error) {
	issuer, stamp, err := b.issuer(ctx)
	if err != nil {
		return nil, err
	}
	who, err := b.identities.VerifyUser(ctx, []identity.Issuer{issuer}, a.password)
	if errkind.Of(err) == errkind.Conflict {
		return nil, errkind.Unauthenticated.Wrap(err)
	} else if err != nil {
		return nil, errkind.Unavailable.Wrap(err)
	}
	names := []string{who.User()}
	if b.nameClaim != nil {
		names = who.Values(b.nameClaim...)
	}
	if len(names) != 1 || checkName(names[0]) != nil {
		return nil, errkind.Unauthenticated.Errorf("the JWT gives the user's name as %.200q; set ^name_claim to a claim with one printable value", names)
	}
	return &pb.Login{Name: names[0], Groups: who.Values(b.groupsClaim...), PasswordStamp: stamp, NotAfter: timestamppb.New(who.Expires)}, nil
}

// stillHolds is asked for every request, since it reads only the store.
func (b *jwtBackend) stillHolds(ctx context.Context, login *pb.Login) error {
	_, stamp, err := b.issuer(ctx)
	if err == nil && stamp != login.GetPasswordStamp() {
		return errkind.Unauthenticated.Errorf("the identity %s has changed since the login", b.identity)
	}
	return err
}
