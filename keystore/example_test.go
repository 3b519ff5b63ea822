package keystore_test

import (
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"fmt"
	"log"

	"github.com/fleetpki/fleetpki/keystore"
)

// Two keys claim one minion id, and only a fingerprint decides between them.
func Example() {
	var claims keystore.Claims
	for range 2 {
		private, err := rsa.GenerateKey(rand.Reader, 2048)
		if err != nil {
			log.Fatal(err)
		}
		key, err := keystore.ParseKey(pem.EncodeToMemory(&pem.Block{Type: "RSA PUBLIC KEY", Bytes: x509.MarshalPKCS1PublicKey(&private.PublicKey)}))
		if err != nil {
			log.Fatal(err)
		}
		if claims, err = claims.Offer(key); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(claims[0].State, claims[1].State)

	_, err := claims.Accept("")
	fmt.Println("conflict:", errors.Is(err, keystore.ErrConflict))

	if claims, err = claims.Accept(keystore.Fingerprint(claims[1].Text)); err != nil {
		log.Fatal(err)
	}
	fmt.Println(claims[0].State, claims[1].State)
	// Output:
	// pending denied
	// conflict: true
	// rejected accepted
}
