import { readFileSync } from 'node:fs';
import { createBadRequest } from './errors.ts';
import type { ChatRequest, ReplayOptions, Reply } from './options.ts';

interface Schema {
  properties?: Record<string, Schema>;
  items?: Schema;
}

/** An array gets one item per recorded output, and every scalar gets the output itself. */
function fillSchema({ properties, items }: Schema, outputs: string[]): unknown {
  if (items) return outputs.map((output) => fillSchema(items, [output]));
  if (!properties) return outputs[0];
  return Object.fromEntries(Object.entries(properties).map(([name, field]) => [name, fillSchema(field, outputs)]));
}

/** Answers with the outputs that real models gave to the same rows. */
export class Replay {
  readonly #records = new Map<string, Record<string, string>>();
  readonly #columnByModel: ReplayOptions['columnByModel'];
  readonly #keyPattern: RegExp | undefined;

  constructor({ path, columnByModel, keyColumn = 'text', keyPattern }: ReplayOptions) {
    this.#columnByModel = columnByModel;
    this.#keyPattern = keyPattern ? new RegExp(keyPattern, 'g') : undefined;
    for (const line of readFileSync(path, 'utf8').split('\n').filter(Boolean)) {
      const record = JSON.parse(line) as Record<string, string>;
      this.#records.set(`${record[keyColumn]}`.trim(), record);
    }
  }

  buildReply({ model, response_format, tools }: ChatRequest, lastUser: string): Reply | string {
    const column = this.#columnByModel[model];
    const keys = this.#keyPattern ? [...lastUser.matchAll(this.#keyPattern)].map(([, key]) => key!) : [lastUser.trim()];
    const outputs = keys.flatMap((key) => this.#records.get(key)?.[column ?? ''] ?? []);
    if (outputs.length === 0 || outputs.length < keys.length) {
      throw createBadRequest(`The replay has no recorded output of model ${model} for this prompt.`, 'messages');
    }
    const tool = tools?.length === 1 ? tools[0]!.function : undefined;
    if (tool) return { toolCalls: [{ name: tool.name, arguments: fillSchema(tool.parameters ?? {}, outputs) }] };
    const schema = response_format?.json_schema?.schema;
    return schema ? JSON.stringify(fillSchema(schema, outputs)) : outputs.join('\n');
  }
}
