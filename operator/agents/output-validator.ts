import { ApwaError, type ErrorInfo, ValidationError } from '../api/errors.ts';
import type { SubtaskTemplateSpec } from '../api/v1alpha1/template.ts';
import { type Json, parseExact, type Row } from '../common/json.ts';
import { type Mismatch, Schema } from '../json-schema/schema.ts';
import { isDeeperThan, MAX_NESTING } from '../tables/limits.ts';
import { formatSchemaStatement } from '../llm/output-format.ts';
import { Condition, type Prompt } from './liquid/prompt.ts';

/** Why an output is rejected. `feedback` is sent to the model, and can quote the output. */
export interface ValidationFailure extends ErrorInfo {
  feedback: string;
}

const CODE_FENCE = /^```(?:json)?\n(.*)```$/is;

function createSchemaViolation({ rule, details }: Mismatch): ValidationFailure {
  return {
    reason: 'SchemaViolation',
    message: `The answer breaks the schema: ${rule}.`,
    feedback: `It breaks the schema: ${details}.`,
  };
}

/** Validates outputs against a template's `output.schema` and `output.assertions`. */
export class OutputValidator {
  readonly schema: Schema | undefined;
  readonly assertions: { condition: Prompt; message: string }[];

  constructor(output: SubtaskTemplateSpec['output'], sourceLocation: string) {
    this.schema = output?.schema && new Schema(output.schema, `${sourceLocation} output.schema`);
    if (this.schema && (this.schema.resolved.isNullable || this.schema.resolved.types.join() !== 'object')) {
      throw new ValidationError(
        'InvalidSchema',
        `${sourceLocation} output.schema needs "type: object". Put other types in a property.`,
      );
    }
    this.assertions = (output?.assertions ?? []).map(({ that, message }, index) => ({
      condition: new Condition(that, `${sourceLocation} output.assertions[${index}]`),
      message,
    }));
  }

  /** Not every server shows `response_format` to the model, so the prompt states the schema too. */
  getInstructions(): string | undefined {
    return this.schema && `Reply with one JSON object and nothing else.${formatSchemaStatement(this.schema.json)}`;
  }

  /** Removes the code fence or prose that some models put around their JSON. */
  extractOutput(text: string): string {
    if (!this.schema) return text;
    return extractJsonObject(text) ?? CODE_FENCE.exec(text.trim())?.[1] ?? text;
  }

  parseValue(text: string): Json {
    return this.schema ? this.schema.applyDefaults(parseExact(text)) : text;
  }

  /** Like `parseValue`, but throws if undeclared keys replace the declared ones: the cache can hold such a response. */
  parseOutput(text: string): Json {
    if (!this.schema) return text;
    const value = parseExact(text);
    const mismatch = this.schema.findUnknownKeys(value);
    if (!mismatch) return this.schema.applyDefaults(value);
    const { reason, message } = createSchemaViolation(mismatch);
    throw new ApwaError(reason, message);
  }

  validate(text: string, scope: Row | undefined): ValidationFailure | undefined {
    if (!text.trim()) return { reason: 'EmptyAnswer', message: 'The answer is empty.', feedback: 'It was empty.' };
    return this.#checkSchema(text) ?? this.checkAssertions(text, scope);
  }

  #checkSchema(text: string): ValidationFailure | undefined {
    if (!this.schema) return undefined;
    let value: Json;
    try {
      value = JSON.parse(text) as Json;
    } catch (error) {
      const feedback = `It is not valid JSON: ${(error as Error).message}.`;
      return { reason: 'SchemaViolation', message: 'The answer is not exactly one JSON value.', feedback };
    }
    if (isDeeperThan(value, MAX_NESTING)) {
      const description = `is nested more than ${MAX_NESTING} levels deep.`;
      return { reason: 'NestedTooDeep', message: `The answer ${description}`, feedback: `It ${description}` };
    }
    // Runs before `findMismatch` deletes nulls, so that it sees the same keys as `parseOutput`.
    const unknownKeys = this.schema.findUnknownKeys(value);
    const mismatch = this.schema.findMismatch(value) ?? unknownKeys;
    return mismatch && createSchemaViolation(mismatch);
  }

  checkAssertions(text: string, scope: Row | undefined): ValidationFailure | undefined {
    if (!this.assertions.length) return undefined;
    const assertionScope = { ...scope, output: this.parseValue(text) };
    const failedMessages = this.assertions
      .filter(({ condition }) => !condition.render(assertionScope))
      .map(({ message }) => message);
    if (!failedMessages.length) return undefined;
    return {
      reason: 'AssertionFailed',
      message: `An assertion failed: ${failedMessages.slice(0, 3).join(' ')}`,
      feedback: failedMessages.join('\n'),
    };
  }
}

/** A brace that opens an object, also one with single-quoted or unquoted keys. `{name}` in prose does not. */
const OBJECT_START = /\{\s*(?:["'}]|[\w$]+\s*:)/g;
/** Text beside an object that shows it to be a part of a larger, malformed JSON value. */
const JSON_BEFORE = /(?:["']\s*:|\[)\s*$/;
const JSON_AFTER = /^\s*(?:[}\]]|,\s*(?:"[^"]*"\s*:|[{}\]]))/;
const CONTEXT_LENGTH = 200;

/** The index after the brace that closes the one at `start`, or undefined if there is none. */
function findObjectEnd(text: string, start: number): number | undefined {
  let depth = 0;
  let isInString = false;
  for (let index = start; index < text.length; index++) {
    const character = text[index];
    if (character === '"') isInString = !isInString;
    else if (isInString) index += character === '\\' ? 1 : 0;
    else if (character === '{') depth++;
    else if (character === '}' && --depth === 0) return index + 1;
  }
  return undefined;
}

/** The only JSON object in `text`, which may repeat it. Undefined if there is none, or a second one, valid or not. */
export function extractJsonObject(text: string): string | undefined {
  let objectText: string | undefined;
  for (let offset = 0; ;) {
    OBJECT_START.lastIndex = offset;
    const start = OBJECT_START.exec(text)?.index;
    // In prose, `{}` is more likely a mention than an output.
    if (start === undefined) return objectText && /^\{\s*\}$/.test(objectText) ? undefined : objectText;
    const end = findObjectEnd(text, start);
    if (end === undefined) return undefined;
    const candidate = text.slice(start, end);
    const isFragment =
      JSON_BEFORE.test(text.slice(Math.max(offset, start - CONTEXT_LENGTH), start)) ||
      JSON_AFTER.test(text.slice(end, end + CONTEXT_LENGTH));
    if (isFragment || (objectText !== undefined && objectText !== candidate)) return undefined;
    objectText = candidate;
    offset = end;
  }
}
