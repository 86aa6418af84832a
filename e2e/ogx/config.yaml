# An ogx server with only its files and batches APIs, in front of the chat endpoint at UPSTREAM_URL.
version: 2
distro_name: apwa-batches
apis: [batches, files, inference]
providers:
  inference:
    - provider_id: upstream
      provider_type: remote::vllm
      config:
        base_url: ${env.UPSTREAM_URL}
        api_token: unused
  files:
    - provider_id: files
      provider_type: inline::localfs
      config:
        storage_dir: ${env.DATA_DIRECTORY}/files
        metadata_store: { table_name: files_metadata, backend: sql_default }
  batches:
    - provider_id: batches
      provider_type: inline::reference
      config:
        sqlstore: { table_name: batches, backend: sql_default }
storage:
  backends:
    kv_default:
      type: kv_sqlite
      db_path: ${env.DATA_DIRECTORY}/kv.db
    sql_default:
      type: sql_sqlite
      db_path: ${env.DATA_DIRECTORY}/sql.db
  stores:
    metadata: { namespace: registry, backend: kv_default }
    inference: { table_name: inference_store, backend: sql_default }
    conversations: { table_name: conversations, backend: sql_default }
    prompts: { table_name: prompts, backend: sql_default }
    connectors: { table_name: connectors, backend: sql_default }
server:
  host: 127.0.0.1
registered_resources:
  models:
    - { model_id: sim, provider_id: upstream, model_type: llm }
