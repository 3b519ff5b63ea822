package keystore

import (
	"crypto/rsa"
	"crypto/x509"
	"encoding/base64"
	"errors"
	"io"
	"regexp"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/fleetpki/fleetpki/internal/base/textfile"
)

const (
	fixRewrite    = "on the minion, rewrite it with: openssl rsa -in minion.pem -pubout -out minion.pub"
	fixRegenerate = "remove minion.pem and minion.pub and restart the minion to make a new pair"
)

var (
	errEmpty      = errors.New("the text is empty; " + fixRewrite)
	errNotAKey    = errors.New("the text is not a PEM public key; " + fixRewrite)
	errDamaged    = errors.New("the key is cut short or damaged; " + fixRewrite)
	errSeveral    = errors.New("the text holds more than one key; " + fixRewrite)
	errStrayText  = errors.New("there is other text around the key; " + fixRewrite)
	errMarkerLine = errors.New("key data shares a line with BEGIN or END; " + fixRewrite)
	errNotRSA     = errors.New("it is not an RSA key, the only kind that Salt can use; " + fixRegenerate)
	errPrivate    = errors.New("it is a private key, which must now count as exposed; " + fixRegenerate)
)

var (
	pemBegin = regexp.MustCompile(`-----BEGIN ((?:RSA )?PUBLIC KEY)-----`)
	sshType  = regexp.MustCompile(`(?:ssh|ecdsa-sha2)-[a-z0-9]+ AAAA`)
)

// decode finds the key in text. Salt's three crypto libraries each skip
// different things, and encoding/pem others again, so this allows only layouts
// in which all of them find either the same key or none.
func decode(text string) (*rsa.PublicKey, spelling, error) {
	// The text is valid UTF-8, so decoding can only take a byte order mark off it. Line endings stay, as they matter to Salt.
	decoded, _ := io.ReadAll(textfile.Decode(strings.NewReader(trim(text))))
	hasBOM := len(decoded) < len(trim(text))
	text = trim(string(decoded))
	sshKeys := len(sshType.FindAllStringIndex(text, 2))
	decodeForm := decodePEM
	switch {
	case text == "":
		return nil, spelling{}, errEmpty
	case strings.Contains(text, "PRIVATE KEY"):
		return nil, spelling{}, errPrivate
	case strings.Count(text, "-----BEGIN")+sshKeys > 1:
		return nil, spelling{}, errSeveral
	case sshKeys == 1:
		decodeForm = decodeOpenSSH
	}
	public, found, err := decodeForm(text)
	if hasBOM {
		found = worst(found, spelledWithBOM)
	}
	return public, found, err
}

func decodePEM(text string) (*rsa.PublicKey, spelling, error) {
	begin := pemBegin.FindStringSubmatchIndex(text)
	if begin == nil {
		return nil, spelling{}, errNotAKey
	}
	before, label := text[:begin[0]], text[begin[2]:begin[3]]
	body, after, complete := strings.Cut(text[begin[1]:], "-----END "+label+"-----")
	if !complete {
		return nil, spelling{}, errDamaged
	}
	if !onlyComments(before) || (after != "" && after != `\n`) {
		return nil, spelling{}, errStrayText
	}
	encoded, found, err := unwrap(body)
	if err != nil {
		return nil, spelling{}, err
	}
	if after != "" && found != spelledOnOneLine {
		return nil, spelling{}, errStrayText
	}
	if before != "" {
		found = worst(found, spelledWithComment)
	}
	if !strings.HasSuffix("\n"+before, "\n") {
		found = worst(found, spelledIndented)
	}
	public, structure, err := decodeDER(encoded, label)
	return public, worst(found, structure), err
}

func onlyComments(text string) bool {
	for line := range strings.Lines(text) {
		if trim(line) != "" && (trim(line)[0] != '#' || !strings.HasSuffix(line, "\n")) {
			return false
		}
	}
	return true
}

// unwrap returns the base64 that stands between the BEGIN and END markers.
func unwrap(body string) (string, spelling, error) {
	if !strings.ContainsAny(body, "\t\r\n\v\f") {
		return strings.NewReplacer(" ", "", `\n`, "", `\r`, "").Replace(body), spelledOnOneLine, nil
	}
	// Salt's fingerprint skips the first and the last line. With data on those,
	// an unauthenticated client could build a larger key around the lines of a
	// genuine one, and it would show the genuine fingerprint.
	lines := strings.Split(body, "\n")
	beforeEnd := lines[len(lines)-1]
	if trim(lines[0]) != "" || trim(beforeEnd) != "" {
		return "", spelling{}, errMarkerLine
	}
	var found spelling
	if beforeEnd != "" {
		found = spelledIndented
	}
	words := strings.FieldsFunc(body, func(r rune) bool { return strings.ContainsRune(asciiSpace, r) })
	return strings.Join(words, ""), found, nil
}

// decodeDER tries both structures under either label, as some releases of
// pycryptodome wrote one under the label of the other.
func decodeDER(encoded, label string) (*rsa.PublicKey, spelling, error) {
	der, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	if parsed, err := x509.ParsePKIXPublicKey(der); err == nil {
		public, ok := parsed.(*rsa.PublicKey)
		if !ok {
			return nil, spelling{}, errNotRSA
		}
		return public, spelling{}, nil
	}
	public, err := x509.ParsePKCS1PublicKey(der)
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	if label == "PUBLIC KEY" {
		return public, spelledMislabelled, nil
	}
	return public, spelledPKCS1, nil
}

func decodeOpenSSH(text string) (*rsa.PublicKey, spelling, error) {
	if sshType.FindStringIndex(text)[0] != 0 || strings.ContainsAny(text, "\r\n") {
		return nil, spelling{}, errStrayText
	}
	fields := strings.Split(text, " ")
	if fields[0] != ssh.KeyAlgoRSA {
		return nil, spelling{}, errNotRSA
	}
	wire, err := base64.StdEncoding.DecodeString(fields[1])
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	parsed, err := ssh.ParsePublicKey(wire)
	if err != nil {
		return nil, spelling{}, errDamaged
	}
	if plain, ok := parsed.(ssh.CryptoPublicKey); ok {
		if public, ok := plain.CryptoPublicKey().(*rsa.PublicKey); ok {
			return public, spelledOpenSSH, nil
		}
	}
	return nil, spelling{}, errNotRSA
}
