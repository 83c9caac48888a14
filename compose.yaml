services:
  ringmill:
    build: .
    environment:
      RINGMILL_API_KEY: ${RINGMILL_API_KEY:?set it to the key that clients must send}
      RINGMILL_MODEL: ${RINGMILL_MODEL:-HuggingFaceTB/SmolLM2-360M-Instruct}
      HF_TOKEN:  # passed on if it is set, for gated models
    ports:
      - "127.0.0.1:8000:8000"  # "8000:8000" serves the network, in plain HTTP
    volumes:
      - data:/data
    restart: unless-stopped
    stop_grace_period: 130s  # longer than --drain-seconds
    read_only: true
    tmpfs:
      - /tmp
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true

volumes:
  data:
