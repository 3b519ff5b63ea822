# UNBUILT: no container engine has run this file, and no test does.
# The binary is static, so it has neither PAM nor PKCS#11. See docs/production.md.
FROM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /out/fleetpki ./cmd/fleetpki \
 && install -d -m 0700 /out/lib/fleetpki

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/fleetpki /usr/bin/fleetpki
COPY --from=build --chown=65532:65532 /out/lib /var/lib
USER 65532:65532
ENV PATH=/usr/bin FLEETPKI_DIR=/var/lib/fleetpki
VOLUME /var/lib/fleetpki
EXPOSE 8140 8141
ENTRYPOINT ["fleetpki"]
# Not --init: a lost volume must not become a new CA.
CMD ["serve"]
