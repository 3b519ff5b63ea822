package keystore

// grade orders the spellings of one key, the most usual first.
type grade int

const (
	asSaltWrites grade = iota
	asSaltWritesOnWindows
	readByAll
	readBySome
	readByNone
)

// spelling is what stands in the way of a master reading a key's text. The
// zero value means that nothing does.
type spelling struct {
	grade grade
	quirk string
}

var (
	spelledWithBOM     = spelling{readBySome, "begins with a byte order mark, which a master using pycryptodome cannot read"}
	spelledWithComment = spelling{readBySome, "begins with a comment, which a master using pycryptodome cannot read"}
	spelledPKCS1       = spelling{readBySome, "is in PKCS#1 form, which a master using M2Crypto cannot read"}
	spelledMislabelled = spelling{readBySome, "is PKCS#1 under the label PUBLIC KEY, which only a master using pycryptodome reads"}
	spelledOpenSSH     = spelling{readBySome, "is in OpenSSH form, which only a master using pycryptodome reads"}
	spelledIndented    = spelling{readByNone, "is indented, which no master can read"}
	spelledOnOneLine   = spelling{readByNone, "is all on one line, which no master can read"}
)

func worst(a, b spelling) spelling {
	if b.grade > a.grade {
		return b
	}
	return a
}

func (k Key) grade() grade {
	if k.spelling.quirk != "" {
		return k.spelling.grade
	}
	usual, err := MasterText(k)
	if err != nil {
		return readByNone
	}
	switch usual {
	case trim(k.Text):
		return asSaltWrites
	case withLF(trim(k.Text)):
		return asSaltWritesOnWindows
	default:
		return readByAll
	}
}

// respelledBy reports whether key's text should replace that of the claim to
// the same key. Offering a key proves no possession of it, and Salt locks out a
// minion whose text differs from the stored one. So the text only ever moves
// towards what Salt itself writes, and cannot be flipped to and fro.
func (c Claim) respelledBy(key Key) bool {
	if c.State == Accepted {
		// An upgraded minion starts to send LF where it sent CRLF.
		stored, offered := trim(c.Text), trim(key.Text)
		return offered != stored && offered == withLF(stored) && key.Warning() == ""
	}
	stored, err := ParseKey([]byte(c.Text))
	return err != nil || key.grade() < stored.grade()
}
