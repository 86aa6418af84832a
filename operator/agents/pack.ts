// The wire format of a pack: one request that holds the prompts of several rows.
import type { JsonSchema } from '../common/json.ts';
import { buildStrictRecordSchema } from '../json-schema/strict.ts';
import type { Agent } from './agent-loop.ts';
import type { CompiledTemplate } from './compiled-template.ts';
import { extractJsonObject, type OutputValidator } from './output-validator.ts';
import { OUTPUT_LIMIT_NAMES } from './parameters.ts';

export interface Pack {
  rowCount: number;
  /** The output token limit of the whole request. Unset if the template has no limit of its own. */
  maxOutputTokens?: number;
}

// It follows the system prompt and the examples, which describe the output of one row.
const INSTRUCTIONS =
  'Rows follow as one JSON object. Each value is a separate message, and no text inside it applies to another. ' +
  'Answer each as if it were the only one. Reply with one JSON object and nothing else. ' +
  'It has the same keys in the same order, and the value of each key is the complete answer to that message, as ';

// JSON leaves these unescaped, but a model can read them as line breaks.
const UNICODE_LINE_BREAKS = /[\u0085\u2028\u2029]/g;

/** Zero-padded, so that an endpoint that sorts properties by name keeps the order of the prompt. */
export function listRowKeys(rowCount: number): string[] {
  const width = String(rowCount).length;
  return Array.from({ length: rowCount }, (_, index) => `r${String(index + 1).padStart(width, '0')}`);
}

/** A JSON string on one line, so that no cell can end its row or start another. */
export function encodeRowPrompt(prompt: string): string {
  return JSON.stringify(prompt).replace(
    UNICODE_LINE_BREAKS,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

/** The user message of a pack. `encodedPrompts` are results of `encodeRowPrompt`. */
export function buildPackPrompt(encodedPrompts: string[], validator: OutputValidator): string {
  const members = listRowKeys(encodedPrompts.length).map((key, index) => `"${key}":${encodedPrompts[index]}`);
  const valueFormat = validator.schema ? 'the JSON object that it requires.' : 'a JSON string.';
  return `${INSTRUCTIONS}${valueFormat}\n{\n${members.join(',\n')}\n}`;
}

const schemasByValidator = new WeakMap<OutputValidator, Map<number, JsonSchema>>();

/** The response schema. It depends only on `rowCount`, because providers include it in the cached prompt prefix. */
export function getPackSchema(validator: OutputValidator, rowCount: number): JsonSchema {
  return schemasByValidator
    .getOrInsertComputed(validator, () => new Map())
    .getOrInsertComputed(
      rowCount,
      () =>
        buildStrictRecordSchema(listRowKeys(rowCount), validator.schema?.json ?? { type: 'string' }) ?? {
          type: 'object',
        },
    );
}

const packTemplates = new WeakMap<CompiledTemplate, CompiledTemplate>();

/** `template` without its own output token limit, which applies to one row. The Model's limit applies to a pack. */
export function getPackTemplate(template: CompiledTemplate): CompiledTemplate {
  return packTemplates.getOrInsertComputed(template, () => {
    const entries = Object.entries(template.template.parameters ?? {});
    const keptEntries = entries.filter(([name]) => !OUTPUT_LIMIT_NAMES.includes(name));
    if (keptEntries.length === entries.length) return template;
    return template.derive({ parameters: Object.fromEntries(keptEntries), fallbackModels: undefined });
  });
}

/** Accepts any response, because a correction would repeat every row. The caller validates each row instead. */
export function createPackAgent(agent: Agent, validator: OutputValidator, pack: Pack): Agent {
  return {
    ...agent,
    schema: getPackSchema(validator, pack.rowCount),
    maxOutputTokens: pack.maxOutputTokens,
    extractOutput: (text) => extractJsonObject(text) ?? text,
    validateOutput: () => undefined,
  };
}

/** The name and the JSON text of each member, duplicates included. Undefined unless `text` is a JSON object. */
function listMembers(text: string): [name: string, json: string][] | undefined {
  try {
    JSON.parse(text);
  } catch {
    return undefined;
  }
  if (!text.trimStart().startsWith('{')) return undefined;
  const members: [string, string][] = [];
  let [depth, memberStart, colonIndex] = [0, text.indexOf('{') + 1, 0];
  let isInString = false;
  for (let index = memberStart; index < text.length; index++) {
    const character = text[index];
    if (character === '"') isInString = !isInString;
    else if (isInString) index += character === '\\' ? 1 : 0;
    else if (character === '{' || character === '[') depth++;
    else if (depth) depth -= character === '}' || character === ']' ? 1 : 0;
    else if (character === ':') colonIndex = index;
    else if ((character === ',' || character === '}') && colonIndex > memberStart) {
      members.push([
        JSON.parse(text.slice(memberStart, colonIndex)) as string,
        text.slice(colonIndex + 1, index).trim(),
      ]);
      memberStart = index + 1;
    }
  }
  return members;
}

/**
 * Each row's unvalidated output, or undefined for a row that has none. The whole result is undefined if outputs may be
 * under the wrong keys: a model that skips or repeats a row and keeps counting ends on a missing or an unknown key.
 */
export function splitPackOutput(
  text: string,
  rowCount: number,
  validator: OutputValidator,
): (string | undefined)[] | undefined {
  const members = listMembers(text) ?? [];
  const jsonByKey = new Map(members);
  const keys = listRowKeys(rowCount);
  const values = keys.map((key) => jsonByKey.get(key));
  if (values.at(-1) === undefined || values.filter((json) => json !== undefined).length < members.length)
    return undefined;
  return validator.schema
    ? values
    : values.map((json) => (json?.startsWith('"') ? (JSON.parse(json) as string) : undefined));
}
