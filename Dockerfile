FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN triple="$(uname -m)-unknown-linux-gnu" \
    && RUSTFLAGS='-C target-feature=+crt-static' cargo build --release --locked --target "$triple" \
        --package holdfast-agent --package holdfast-operator \
    && install -D -t /image "target/$triple/release/holdfast-agent" "target/$triple/release/holdfast-operator" \
    && install -m 644 LICENSE /image

FROM scratch
COPY --from=build /image /
ENV PATH=/
