package login

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"

	"github.com/go-ldap/ldap/v3"

	pb "github.com/fleetpki/fleetpki/api/proto/fleetpki/v1"
	"github.com/fleetpki/fleetpki/internal/base/errkind"
	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

func (d *directory) check(ctx context.Context, a attempt) (login *pb.Login, err error) {
	err = d.connected(ctx, func(conn *ldap.Conn) error {
		login, err = d.ask(conn, a)
		return err
	})
	return login, err
}

// connected runs use on a new connection, all within the timeout.
func (d *directory) connected(ctx context.Context, use func(*ldap.Conn) error) (err error) {
	ctx, cancel := context.WithTimeout(ctx, d.timeout)
	defer cancel()
	defer func() {
		if err != nil && ctx.Err() != nil {
			err = fmt.Errorf("%s did not answer within %s: %w", d.host, d.timeout, err)
		}
	}()
	socket, err := new(net.Dialer).DialContext(ctx, "tcp", net.JoinHostPort(d.host, d.port))
	if err != nil {
		return err
	}
	// Closing the socket ends every wait, in a TLS handshake too.
	context.AfterFunc(ctx, func() { _ = socket.Close() })
	conn, err := d.secure(ctx, socket)
	if err != nil {
		return fmt.Errorf("TLS with %s: %w", d.host, err)
	}
	defer conn.Close()
	return use(conn)
}

func (d *directory) ask(conn *ldap.Conn, a attempt) (*pb.Login, error) {
	user, err := d.authenticate(conn, a)
	if err != nil {
		return nil, err
	}
	name := canonical(user, d.nameAttribute)
	if checkName(name) != nil {
		return nil, errkind.Unauthenticated.Errorf("%s has no single usable %s; set ^nameattribute to what names a user", user.DN, d.nameAttribute)
	}
	if err := d.bindSearchAccount(conn); err != nil {
		return nil, err
	}
	groups, err := d.groups(conn, user, name)
	return &pb.Login{Name: name, Groups: groups, PasswordStamp: entryStamp(user)}, err
}

func (d *directory) secure(ctx context.Context, socket net.Conn) (*ldap.Conn, error) {
	if d.ldaps {
		secured := tls.Client(socket, d.tls)
		if err := secured.HandshakeContext(ctx); err != nil {
			return nil, err
		}
		socket = secured
	}
	conn := ldap.NewConn(socket, d.ldaps)
	conn.SetTimeout(d.timeout)
	conn.Start()
	if d.startTLS {
		if err := conn.StartTLS(d.tls); err != nil {
			_ = conn.Close()
			return nil, err
		}
	}
	return conn, nil
}

// authenticate returns the entry that the password belongs to.
func (d *directory) authenticate(conn *ldap.Conn, a attempt) (*ldap.Entry, error) {
	ownDN := placeholder.ReplaceAllLiteralString(d.bindDN, ldap.EscapeDN(a.name))
	err := d.bindSearchAccount(conn)
	if d.bindsAsUser() {
		err = bindUser(conn, ownDN, a.password)
	}
	if err != nil {
		return nil, err
	}
	if d.filter == "" {
		return d.findUser(conn, ownDN, ldap.ScopeBaseObject, "(objectClass=*)")
	}
	user, err := d.findByFilter(conn, a.name)
	if err != nil {
		return nil, err
	}
	return user, bindUser(conn, user.DN, a.password)
}

// bindSearchAccount does nothing if there is none. It reads the password anew,
// so that a rotation needs no restart.
func (d *directory) bindSearchAccount(conn *ldap.Conn) error {
	if d.bindPasswordFile == "" {
		return nil
	}
	password, err := textfile.ReadSecret(d.bindPasswordFile)
	if err == nil {
		_, err = textfile.TrySecret(password, func(password string) (*ldap.SimpleBindResult, error) {
			return conn.SimpleBind(ldap.NewSimpleBindRequest(d.bindDN, password, nil))
		})
	}
	if err != nil {
		return fmt.Errorf("bind with ^binddn and ^bindpw_file: %w", err)
	}
	return nil
}

func bindUser(conn *ldap.Conn, dn, password string) error {
	err := conn.Bind(dn, password)
	if err == nil {
		return nil
	}
	// Directories differ in their codes for a locked account. Those from
	// ErrorNetwork up are the library's own.
	if answer, ok := errors.AsType[*ldap.Error](err); ok && answer.ResultCode < ldap.ErrorNetwork &&
		!ldap.IsErrorAnyOf(err, ldap.LDAPResultBusy, ldap.LDAPResultUnavailable) {
		return errkind.Unauthenticated.Errorf("the directory refused %s: %s", dn, ldap.LDAPResultCodeMap[answer.ResultCode])
	}
	return fmt.Errorf("bind as %s: %w", dn, err)
}

func (d *directory) findByFilter(conn *ldap.Conn, name string) (*ldap.Entry, error) {
	return d.findUser(conn, d.baseDN, d.scope, placeholder.ReplaceAllLiteralString(d.filter, ldap.EscapeFilter(name)))
}

func (d *directory) findUser(conn *ldap.Conn, base string, scope int, filter string) (*ldap.Entry, error) {
	request := &ldap.SearchRequest{BaseDN: base, Scope: scope, Filter: filter, SizeLimit: 2, Attributes: append([]string{d.nameAttribute}, stampAttributes...)}
	if d.groupAttribute != "" {
		request.Attributes = append(request.Attributes, d.groupAttribute)
	}
	found, err := d.search(conn, request)
	switch {
	case len(found) > 1 || ldap.IsErrorWithCode(err, ldap.LDAPResultSizeLimitExceeded):
		return nil, errkind.Unauthenticated.Errorf("several entries match %s", filter)
	case err != nil:
		return nil, err
	case len(found) == 0:
		return nil, errkind.Unauthenticated.Errorf("no such user: nothing in %s matches %s", base, filter)
	}
	return found[0], nil
}

func (d *directory) search(conn *ldap.Conn, request *ldap.SearchRequest) ([]*ldap.Entry, error) {
	request.TimeLimit = int(d.timeout.Seconds())
	result, err := conn.Search(request)
	if err != nil {
		return nil, fmt.Errorf("search %s: %w", request.BaseDN, err)
	}
	return result.Entries, nil
}

// groups counts only those below groupBase: elsewhere, whoever may make an entry
// could call it "admins".
func (d *directory) groups(conn *ldap.Conn, user *ldap.Entry, name string) ([]string, error) {
	found, err := d.search(conn, &ldap.SearchRequest{
		BaseDN: d.groupBase.String(), Scope: ldap.ScopeWholeSubtree, Filter: d.groupFilter(user.DN, name), Attributes: []string{"cn"},
	})
	if err != nil && (!d.groupBaseIsDefault || !ldap.IsErrorWithCode(err, ldap.LDAPResultNoSuchObject)) {
		return nil, err
	}
	for _, listed := range user.GetEqualFoldAttributeValues(d.groupAttribute) {
		if dn, err := ldap.ParseDN(listed); err == nil && d.groupBase.AncestorOfFold(dn) {
			found = append(found, &ldap.Entry{DN: listed})
		}
	}
	var groups []string
	for _, group := range found {
		if name := canonical(group, "cn"); name != "" {
			groups = append(groups, name)
		}
	}
	return groups, nil
}

func (d *directory) groupFilter(dn, name string) string {
	member := equals("memberUid", name) + equals("member", dn) + equals("uniqueMember", dn)
	if d.memberAttribute != "" {
		member = equals(d.memberAttribute, name) + equals(d.memberAttribute, dn)
	}
	class := "(objectClass=posixGroup)(objectClass=groupOfNames)(objectClass=groupOfUniqueNames)"
	if d.groupClass != "" {
		class = equals("objectClass", d.groupClass)
	}
	return "(&(|" + class + ")(|" + member + "))"
}

func equals(attribute, value string) string {
	return "(" + attribute + "=" + ldap.EscapeFilter(value) + ")"
}

// canonical returns an entry's one name, whichever spelling or alias found it: the
// attribute's value in the DN, or else its only value. It is empty if there is neither.
func canonical(entry *ldap.Entry, attribute string) string {
	if dn, err := ldap.ParseDN(entry.DN); err == nil && len(dn.RDNs) > 0 {
		for _, part := range dn.RDNs[0].Attributes {
			if strings.EqualFold(part.Type, attribute) {
				return part.Value
			}
		}
	}
	if values := entry.GetEqualFoldAttributeValues(attribute); len(values) == 1 {
		return values[0]
	}
	return ""
}

// revisionAttribute is OpenLDAP's, and changes with each edit of an entry. It is the only
// sign of a new password in a directory that keeps no time of the last change.
const revisionAttribute = "entryCSN"

// Directories hide passwords, and each make has its own names for what shows a change of one.
var (
	passwordTimes = []string{"pwdChangedTime", "pwdLastSet", "pwdUpdateTime", "krbLastPwdChange"}
	// accountFields change when an account is made anew or disabled.
	accountFields = []string{"entryUUID", "objectGUID", "nsUniqueId", "userAccountControl", "nsAccountLock", "shadowLastChange"}
	// loginFields show that mere logins edit the entry, so that its revision says nothing.
	loginFields = []string{"authTimestamp", "pwdLastSuccess", "pwdFailureTime"}

	stampAttributes = slices.Concat(passwordTimes, accountFields, loginFields, []string{revisionAttribute})
)

// entryStamp returns a digest of the account's state and, after a space, the entry's revision if that is needed.
func entryStamp(user *ldap.Entry) string {
	state := [][]string{{strings.ToLower(user.DN)}}
	for _, name := range slices.Concat(passwordTimes, accountFields) {
		state = append(state, user.GetEqualFoldAttributeValues(name))
	}
	stamp := stampOf(fmt.Sprintf("%q", state))
	has := func(name string) bool { return user.GetEqualFoldAttributeValue(name) != "" }
	if slices.ContainsFunc(slices.Concat(passwordTimes, loginFields), has) {
		return stamp
	}
	return stamp + " " + user.GetEqualFoldAttributeValue(revisionAttribute)
}

func sameEntryStamp(a, b string) bool {
	stateA, revisionA, _ := strings.Cut(a, " ")
	stateB, revisionB, _ := strings.Cut(b, " ")
	return stateA == stateB && (revisionA == revisionB || revisionA == "" || revisionB == "")
}

func (d *directory) recheck(ctx context.Context, login *pb.Login) error {
	// Only the user's password, which is not kept, opens such a directory.
	if d.bindsAsUser() {
		return nil
	}
	return d.connected(ctx, func(conn *ldap.Conn) error {
		if err := d.bindSearchAccount(conn); err != nil {
			return err
		}
		user, err := d.findByFilter(conn, login.GetTypedName())
		switch {
		case err != nil:
			return err
		case !sameEntryStamp(entryStamp(user), login.GetPasswordStamp()):
			return errNewPassword
		case d.bindPasswordFile == "":
			return nil // At the login the groups were read as the user, who may see more than we do now.
		}
		groups, err := d.groups(conn, user, login.GetName())
		if err != nil {
			return err
		}
		return checkGroupsKept(login, groups)
	})
}
