services:
  wrenserve:
    build: .
    environment:
      WRENSERVE_MODEL: ${MODEL:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - 127.0.0.1:8000:8000
    volumes:
      - cache:/cache
    init: true
    stop_grace_period: 35s # running answers get 30 s to finish

volumes:
  cache:
