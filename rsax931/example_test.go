package rsax931_test

import (
	"crypto/rand"
	"crypto/rsa"
	"fmt"
	"log"

	"github.com/fleetpki/fleetpki/rsax931"
)

func Example() {
	key, err := rsa.GenerateKey(rand.Reader, 2048)
	if err != nil {
		log.Fatal(err)
	}
	sig, err := rsax931.Sign(key, []byte("salt"))
	if err != nil {
		log.Fatal(err)
	}
	msg, err := rsax931.Recover(&key.PublicKey, sig)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%d bytes hold %q\n", len(sig), msg)
	// Output: 256 bytes hold "salt"
}
