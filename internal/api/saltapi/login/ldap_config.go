package login

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/url"
	"regexp"
	"strings"
	"time"

	"github.com/go-ldap/ldap/v3"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

// placeholder is the one piece of Jinja that Salt's LDAP settings need.
var placeholder = regexp.MustCompile(`\{\{\s*username\s*\}\}`)

// directory is the ldap backend.
type directory struct {
	host, port      string
	ldaps, startTLS bool
	tls             *tls.Config
	timeout         time.Duration

	baseDN, bindDN, bindPasswordFile, filter, nameAttribute string
	scope                                                   int

	groupBase                                   *ldap.DN
	groupBaseIsDefault                          bool
	groupClass, memberAttribute, groupAttribute string
}

func openLDAP(s settings) (checker, error) {
	d := &directory{host: "localhost", scope: ldap.ScopeWholeSubtree, groupAttribute: "memberOf"}
	var uri, caFile, groupDN, personType string
	var plaintext, activeDirectory bool
	groupOU, seconds := "Groups", 10
	err := s.read(fields{
		"uri": text(&uri), "server": text(&d.host), "port": text(&d.port),
		"tls": flag(&d.ldaps), "starttls": flag(&d.startTLS), "ca_file": s.path(&caFile),
		"allow_plaintext": flag(&plaintext), "timeout": decoded(&seconds, "a number of seconds"),
		"basedn": text(&d.baseDN), "binddn": text(&d.bindDN), "bindpw_file": s.path(&d.bindPasswordFile),
		"filter": text(&d.filter), "scope": decoded(&d.scope, "0, 1 or 2"), "nameattribute": text(&d.nameAttribute),
		"groupou": text(&groupOU), "group_basedn": text(&groupDN), "groupclass": text(&d.groupClass),
		"accountattributename": text(&d.memberAttribute), "groupattribute": text(&d.groupAttribute),
		"activedirectory": flag(&activeDirectory), "persontype": text(&personType),

		"bindpw":                        unsafeSetting("put the password in a file, and name that in ^bindpw_file"),
		"no_verify":                     unsafeSetting("name the directory's CA in ^ca_file"),
		"anonymous":                     unsafeSetting("to search anonymously, leave out ^binddn"),
		"auth_by_group_membership_only": unsafeSetting("remove it, since every login needs a password"),
	})
	if err != nil {
		return nil, err
	}
	if seconds < 1 || seconds > int(loginTimeout.Seconds()) {
		return nil, fmt.Errorf("^timeout must be 1 to %.0f seconds", loginTimeout.Seconds())
	}
	d.timeout = time.Duration(seconds) * time.Second
	if activeDirectory {
		// Salt then means by accountattributename the user's attribute, not the group's.
		d.nameAttribute = cmp.Or(d.nameAttribute, d.memberAttribute, "sAMAccountName")
		d.memberAttribute, d.groupClass, groupOU = "member", cmp.Or(d.groupClass, "group"), ""
		d.filter = cmp.Or(d.filter, "(&("+d.nameAttribute+"={{ username }})"+equals("objectClass", cmp.Or(personType, "person"))+")")
	}
	d.nameAttribute = cmp.Or(d.nameAttribute, "uid")
	d.groupBaseIsDefault = groupDN == "" && s.nodes["groupou"] == nil
	if groupDN == "" && groupOU != "" {
		groupDN = "ou=" + groupOU + "," + d.baseDN
	}
	if err := cmp.Or(d.setAddress(uri, plaintext), d.setTrust(caFile), d.checkSearch()); err != nil {
		return nil, err
	}
	if d.groupBase, err = ldap.ParseDN(cmp.Or(groupDN, d.baseDN)); err != nil {
		return nil, fmt.Errorf("^groupou or ^group_basedn makes no DN: %w", err)
	}
	return d, nil
}

func (d *directory) setAddress(uri string, allowPlaintext bool) error {
	if uri != "" {
		u, err := url.Parse(uri)
		if err != nil || u.Scheme != "ldap" && u.Scheme != "ldaps" || u.User != nil || d.ldaps && u.Scheme == "ldap" {
			return errors.New("write ^uri as ldaps://HOST[:PORT], or as ldap://HOST[:PORT] without ^tls")
		}
		d.host, d.port, d.ldaps = u.Hostname(), u.Port(), u.Scheme == "ldaps"
	}
	if d.ldaps {
		d.port = cmp.Or(d.port, ldap.DefaultLdapsPort)
	}
	d.port = cmp.Or(d.port, ldap.DefaultLdapPort)
	_, badPort := net.LookupPort("tcp", d.port)
	address := net.ParseIP(d.host)
	switch {
	case badPort != nil:
		return errors.New("^port must be a number up to 65535")
	case d.host == "" || address == nil && strings.ContainsAny(d.host, ":/ "):
		return errors.New("^server must be a host alone; a URL goes in ^uri")
	case d.ldaps && d.startTLS:
		return errors.New("choose one of ^tls (or ldaps://) and ^starttls")
	case !d.ldaps && !d.startTLS && !allowPlaintext && !address.IsLoopback() && d.host != "localhost":
		return fmt.Errorf("passwords would reach %s unencrypted; set ^tls or ^starttls, or else ^allow_plaintext", d.host)
	}
	return nil
}

func (d *directory) setTrust(caFile string) error {
	d.tls = &tls.Config{ServerName: d.host, MinVersion: tls.VersionTLS12}
	if caFile == "" {
		return nil
	}
	bundle, err := textfile.Read(caFile, maxFileSize)
	if err != nil {
		return fmt.Errorf("^ca_file: %w", err)
	}
	if d.tls.RootCAs = x509.NewCertPool(); !d.tls.RootCAs.AppendCertsFromPEM(bundle) {
		return fmt.Errorf("^ca_file: %s holds no certificate in PEM", caFile)
	}
	return nil
}

func (d *directory) checkSearch() error {
	if d.filter != "" && !strings.HasPrefix(d.filter, "(") {
		d.filter = "(" + d.filter + ")"
	}
	base, badBase := ldap.ParseDN(d.baseDN)
	_, badFilter := ldap.CompileFilter(placeholder.ReplaceAllString(d.filter, "x"))
	switch {
	case badBase != nil || len(base.RDNs) == 0:
		return errors.New("^basedn must be a DN, such as dc=example,dc=com")
	case d.scope < ldap.ScopeBaseObject || d.scope > ldap.ScopeWholeSubtree:
		return errors.New("^scope must be 0, 1 or 2")
	case strings.Contains(placeholder.ReplaceAllString(d.filter+d.bindDN, ""), "{{"):
		return errors.New("^filter and ^binddn can hold no template but {{ username }}")
	case d.filter == "" && !d.bindsAsUser():
		return errors.New("say how to find a user, with {{ username }} in ^filter or in ^binddn")
	case d.filter != "" && (badFilter != nil || !placeholder.MatchString(d.filter)):
		return errors.New("^filter must be an LDAP filter with the name in it, such as (uid={{ username }})")
	case (d.bindDN != "" && !d.bindsAsUser()) != (d.bindPasswordFile != ""):
		return errors.New("a search account needs both ^bindpw_file and a ^binddn without {{ username }}")
	case d.bindPasswordFile != "":
		_, err := textfile.ReadSecret(d.bindPasswordFile)
		return err
	}
	return nil
}

func (d *directory) bindsAsUser() bool { return placeholder.MatchString(d.bindDN) }
