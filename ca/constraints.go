package ca

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/asn1"
	"fmt"
	"net"
	"net/url"
	"slices"
	"strings"
)

// constraints are the CAs of a path, whose name constraints bind all that is issued below them.
// The rules are OpenSSL's. crypto/x509 has no way to ask about one name, and knows no directory names.
type constraints []*x509.Certificate

// allows applies one CA's lists for one type of name.
func allows[T any](permitted, excluded []T, matches func(T) bool) bool {
	return (len(permitted) == 0 || slices.ContainsFunc(permitted, matches)) && !slices.ContainsFunc(excluded, matches)
}

func (cas constraints) all(allow func(*x509.Certificate) bool) bool {
	return !slices.ContainsFunc(cas, func(ca *x509.Certificate) bool { return !allow(ca) })
}

func (cas constraints) none() bool {
	return cas.all(func(ca *x509.Certificate) bool { return extensionValue(ca, oidNameConstraints) == nil })
}

func (cas constraints) allowDNS(name string) bool {
	return cas.all(func(ca *x509.Certificate) bool {
		return allows(ca.PermittedDNSDomains, ca.ExcludedDNSDomains, func(domain string) bool {
			return domain == "" || strings.EqualFold(name, domain) || hasSuffixFold(name, "."+strings.TrimPrefix(domain, "."))
		})
	})
}

func (cas constraints) allowIP(ip net.IP) bool {
	return cas.all(func(ca *x509.Certificate) bool {
		return allows(ca.PermittedIPRanges, ca.ExcludedIPRanges, func(network *net.IPNet) bool { return network.Contains(ip) })
	})
}

func (cas constraints) allowURI(uri *url.URL) bool {
	return cas.all(func(ca *x509.Certificate) bool {
		return allows(ca.PermittedURIDomains, ca.ExcludedURIDomains, func(host string) bool {
			return strings.EqualFold(uri.Hostname(), host) || strings.HasPrefix(host, ".") && hasSuffixFold(uri.Hostname(), host)
		})
	})
}

func (cas constraints) allowSubject(der []byte) bool {
	return cas.all(func(ca *x509.Certificate) bool {
		permitted, excluded := directoryConstraints(ca)
		return allows(permitted, excluded, func(base []byte) bool {
			name, start := canonicalName(der), canonicalName(base)
			return len(name) >= len(start) && slices.Equal(name[:len(start)], start)
		})
	})
}

func hasSuffixFold(text, suffix string) bool {
	return strings.HasSuffix(strings.ToLower(text), strings.ToLower(suffix))
}

// directoryConstraints returns, in DER, the names that subjects must and must not begin with.
func directoryConstraints(ca *x509.Certificate) (permitted, excluded [][]byte) {
	value := extensionValue(ca, oidNameConstraints)
	if value == nil {
		return nil, nil
	}
	type subtrees []struct{ Base asn1.RawValue }
	var lists struct {
		Permitted subtrees `asn1:"optional,tag:0"`
		Excluded  subtrees `asn1:"optional,tag:1"`
	}
	_, _ = asn1.Unmarshal(value, &lists) // The certificate's parser has read it.
	names := func(list subtrees) (ders [][]byte) {
		const directoryName = 4
		for _, subtree := range list {
			if subtree.Base.Tag == directoryName {
				ders = append(ders, subtree.Base.Bytes)
			}
		}
		return ders
	}
	return names(lists.Permitted), names(lists.Excluded)
}

// filter returns the names that the constraints allow, or else those that they do not.
func (cas constraints) filter(names AltNames, allowed bool) AltNames {
	return AltNames{
		DNS: slices.DeleteFunc(slices.Clone(names.DNS), func(name string) bool { return cas.allowDNS(name) != allowed }),
		IPs: slices.DeleteFunc(slices.Clone(names.IPs), func(ip net.IP) bool { return cas.allowIP(ip) != allowed }),
	}
}

// check says which name of a certificate, or of a template with a RawSubject, clients would refuse.
func (cas constraints) check(cert *x509.Certificate) error {
	outside := cas.filter(AltNames{cert.DNSNames, cert.IPAddresses}, false).Plain()
	for _, uri := range cert.URIs {
		if !cas.allowURI(uri) {
			outside = append(outside, uri.String())
		}
	}
	if !cas.allowSubject(cert.RawSubject) {
		outside = append(outside, "the subject "+cert.Subject.String())
	}
	if len(outside) == 0 {
		return nil
	}
	return fmt.Errorf("the CA's name constraints do not allow %.300s, so clients would refuse the certificate; %s", strings.Join(outside, ", "), cas.advice())
}

func (cas constraints) advice() string {
	for _, ca := range cas {
		if len(ca.PermittedDNSDomains) > 0 {
			return "use names in " + strings.Join(ca.PermittedDNSDomains, " or ")
		}
	}
	return "`openssl x509 -text` shows what each CA allows"
}

// subjectFor returns a subject in DER with this common name. Where a CA demands that
// subjects begin with a directory name, it does. Puppet reads the common name alone.
func (cas constraints) subjectFor(commonName string) ([]byte, error) {
	own, err := asn1.Marshal(pkix.Name{CommonName: commonName}.ToRDNSequence())
	if err != nil || cas.allowSubject(own) {
		return own, err
	}
	for _, ca := range cas {
		bases, _ := directoryConstraints(ca)
		for _, base := range bases {
			var start, end []asn1.RawValue
			_, _ = asn1.Unmarshal(base, &start) // A malformed one leaves a subject that is not allowed.
			_, _ = asn1.Unmarshal(own, &end)
			if subject, err := asn1.Marshal(append(start, end...)); err == nil && cas.allowSubject(subject) {
				return subject, nil
			}
		}
	}
	return own, nil
}

// uriFor returns uri if it is allowed, or else one with an allowed host, which has
// the rest of uri as its fragment: scheme://host/path becomes scheme://allowed/#host/path.
func (cas constraints) uriFor(uri *url.URL) *url.URL {
	if cas.allowURI(uri) {
		return uri
	}
	for _, ca := range cas {
		for _, host := range ca.PermittedURIDomains {
			if strings.HasPrefix(host, ".") {
				host = uri.Scheme + host
			}
			if moved := (&url.URL{Scheme: uri.Scheme, Host: host, Path: "/", Fragment: uri.Host + uri.Path}); cas.allowURI(moved) {
				return moved
			}
		}
	}
	return uri
}

// Permitted returns those of names that the name constraints of issuer, and of the CAs above it, allow.
func (c *Chain) Permitted(issuer *x509.Certificate, names AltNames) AltNames {
	return constraints(c.Path(issuer)).filter(names, true)
}

// Forbidden returns those of names that [Chain.Permitted] leaves out.
func (c *Chain) Forbidden(issuer *x509.Certificate, names AltNames) AltNames {
	return constraints(c.Path(issuer)).filter(names, false)
}
