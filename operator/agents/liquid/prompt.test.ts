import { runInThisContext } from 'node:vm';
import { expect, test } from '@jest/globals';
import * as fc from 'fast-check';
import { parseExact } from '../../common/json.ts';
import { liquid } from './engine.ts';
import { checkColumnReferences, Condition, Prompt } from './prompt.ts';

const renderPrompt = (source, row) => new Prompt(source, 'prompt').render(row);

test('joining plain placeholders gives what Liquid gives, and a cell is never evaluated', async () => {
  const piece = fc.constantFrom('{{ a }}', '{{b}}', ' x ', '}', '\n', '{ ', '%}');
  const cell = fc.oneof(fc.jsonValue({ maxDepth: 2 }), fc.constantFrom('{{ b }}', '{% raw %}', '$&'));
  const property = fc.property(fc.array(piece), cell, cell, (pieces, a, b) => {
    const source = pieces.join('');
    expect(renderPrompt(source, { a, b })).toBe(renderPrompt(`{% comment %}{% endcomment %}${source}`, { a, b }));
  });
  await fc.assert(property, { seed: 5, numRuns: 300 });
  expect(renderPrompt('{{ a | upcase }} {{ a }}', { a: '{{ b }}', b: 'secret' })).toBe('{{ B }} {{ b }}');
});

test('numbers keep their digits and still compare, and nested values print as JSON', () => {
  const row = parseExact(
    '{"price": 1.10, "id": 1234567890123456789012345, "meta": {"list": [1.50]}, "first name": "A"}',
  );
  const source =
    '{{ price }} {{ id | append: "!" }} {{ meta }} {{ meta | json }} {% if price > 1 and price == 1.1 %}{{ ["first name"] }}{% endif %}';
  expect(renderPrompt(source, row)).toBe('1.10 1234567890123456789012345! {"list":[1.50]} {"list":[1.50]} A');
});

test.each(['{% include "package.json" %}', '{% render "package.json" %}', '{{ a | nope }}', '{% if a %}'])(
  '%s is rejected',
  (source) => {
    expect(() => new Prompt(source, 'prompt')).toThrow(expect.objectContaining({ reason: 'InvalidTemplate' }));
  },
);

test('a template is disabled after three consecutive render timeouts', () => {
  const { renderLimit } = liquid.options;
  liquid.options.renderLimit = 50;
  const prompt = new Prompt('{% for i in (1..n) %}{% for j in (1..n) %}x{% endfor %}{% endfor %}', 'prompt');
  try {
    for (let row = 0; row < 3; row++) expect(() => prompt.render({ n: 7000 })).toThrow('on this row');
    expect(() => prompt.render({ n: 1 })).toThrow('is not tried again');
  } finally {
    liquid.options.renderLimit = renderLimit;
  }
});

test.each(['{{ a.nope }}', '{{ a.constructor }}', '{% for i in (1..999999999) %}x{% endfor %}'])(
  '%s fails its row',
  (source) => {
    expect(() => renderPrompt(source, { a: {} })).toThrow(expect.objectContaining({ reason: 'TemplateFailed' }));
  },
);

const renderTemplate = (source, json) => new Prompt(source, 'prompt').render(parseExact(json));
const evaluateCondition = (source, row) => Boolean(new Condition(source, 'assertion').render(row));

test.each([
  ...['""', 'null', 'false', '0', '0.00', '[]', '{}', '"false"', '"FALSE"', '"0"', '"0.0"'].map((cell) => [
    cell,
    false,
  ]),
  ...['"a"', 'true', '1', '0.10', '[0]', '{"a": null}', '"true"', '"NO"', '"007"'].map((cell) => [cell, true]),
])('the cell %s is %s in every kind of condition', (cell, expected) => {
  const source = `{% if a %}1{% endif %}{% unless a %}{% else %}1{% endunless %}{% if nil %}{% elsif a %}1{% endif %}
    {%- if not a %}{% else %}1{% endif %}{% if a and true %}1{% endif %}{% if false or a %}1{% endif %}
    {%- for x in (xs | where: "a") %}1{% endfor %}{% for x in (xs | reject_exp: "x", "not x.a") %}1{% endfor %}`;
  expect(renderTemplate(source, `{"a": ${cell}, "xs": [{"a": ${cell}}]}`)).toBe(expected ? '11111111' : '');
});

test('an accepted condition has the value that it has in JavaScript', async () => {
  const { expression } = fc.letrec((tie) => ({
    expression: fc.oneof(
      { maxDepth: 4 },
      fc.constantFrom('a', 'b', 'c'),
      tie('expression').map((inner) => `not ${inner as string}`),
      tie('expression').map((inner) => `(${inner as string})`),
      fc.tuple(tie('expression'), fc.constantFrom('and', 'or'), tie('expression')).map((parts) => parts.join(' ')),
    ),
  }));
  const property = fc.property(expression, fc.boolean(), fc.boolean(), fc.boolean(), (source, a, b, c) => {
    let actual;
    try {
      actual = evaluateCondition(source, { a, b, c });
    } catch (error) {
      expect(source).toMatch(/and.*or/);
      expect(error.message).toContain('(a and b) or c');
      return;
    }
    const script = source.replace(/not|and|or|[abc]/g, (word) => ({ not: '!', and: '&&', or: '||', a, b, c })[word]);
    expect(actual).toBe(runInThisContext(script));
  });
  await fc.assert(property, { seed: 3, numRuns: 400 });
});

test.each([
  ['a == 30', '"30"', true],
  ['a != 30', '"30.0"', false],
  ['a == "3"', '3', true],
  ['a == "7"', '"007"', false],
  ['a == 0', '""', false],
  ['a == true', '"True"', true],
  ['a == false', '"0"', true],
  ['a == false', '""', false],
  ['a > "9"', '"10"', true],
  ['a < 5', '""', false],
  ['a < 5', 'null', false],
  ['a >= 5', '"N/A"', false],
  ['a > "2024-01-09"', '"2024-01-10"', true],
  ['a == "12345678901234567891"', '12345678901234567890', false],
  ['a < "12345678901234567891"', '12345678901234567890', true],
  ['a == blank and a == empty and a != nil', '""', true],
  ['a == nil and a == blank', 'null', true],
  ['a.text contains a.quote', '{"text": "null and void"}', false],
  ['a contains "k"', '{"k": null}', true],
  ['a contains 2', '["1", "2"]', true],
  ['a[0] == a[1]', '[{"x": 1, "y": 2}, {"y": 2, "x": 1.0}]', true],
  ['(a | downcase) contains "ab" and (a | size) == 2', '"AB"', true],
  ['a.size > 0 and a.size != 0 and a.size == nil', '{"x": 1}', true],
  ['a.size', '{"x": 1}', false],
  ['not (a > 5)', '"7/10"', false],
])('%s with a = %s is %s', (source, cell, expected) => {
  expect(evaluateCondition(source, parseExact(`{"a": ${cell}}`))).toBe(expected);
});

test('a type error in a condition fails the row, since no other output could satisfy it', () => {
  expect(() => evaluateCondition('output > 0', { output: [1] })).toThrow('(items | size) > 0');
});

test.each([
  ['{{ a | join: ";" }}', '[{"x": 1.50}, [1], 2.50, null, "t"]', '{"x":1.50};[1];2.50;;t'],
  ['{{ a | truncate: 8 }} {{ "=" | append: a }} {{ a | raw }}', '{"key": 1}', '{"key... ={"key":1} {"key":1}'],
  ['{{ a | upcase }}', '["x", "y"]', '["X","Y"]'],
  ['{{ a | sort | uniq | join: " " }}', '[10.50, null, 9.50, 10.50, 2]', '2 9.50 10.50 '],
  ['{{ a | sort: "p" | map: "p" }}', '[{"p": 10.50}, {"p": 9.50}]', '[9.50,10.50]'],
  ['{{ a | group_by: "p" | size }} {{ a | uniq | size }}', '[{"p": 1.10}, {"p": 1.10}]', '1 1'],
  ['{{ a | where: "n", 3 | size }}', '[{"n": "3"}, {"n": 3.0}, {"n": 4}]', '2'],
  ['{{ a | default: 0 | json }}', '1.10', '1.10'],
  ['{{ a | default: "none" }}', '"0"', '0'],
  ['{{ a | plus: 1 }} {{ a | modulo: 7 }}', '12345678901234567890', '12345678901234567891 1'],
  ['{{ a | plus: 1 }} {{ a | divided_by: 16, true }}', '1e3', '1001 62'],
  ['{{ "a,b,c" | split: "," | slice: 1, a }}', '"1"', '["b"]'],
  ['{{ a[-1] }}{{ a[0] }}{{ a.first | default: 1 }}', '"😀bc"', 'c😀1'],
  ['{{ a.size }} {{ a.first }} {{ a | size }}', '{"size": "XL", "first": "Ann"}', 'XL Ann 2'],
  ['{{ a.size | default: "unknown" }}', '{"color": "red"}', 'unknown'],
  ['{% case a %}{% when 1 %}one{% else %}other{% endcase %}', '"1"', 'one'],
  ['{% assign name = a.nickname or a.name %}{{ name }}', '{"name": "Ann"}', 'Ann'],
  ['{% assign both = a.x and a.y %}{{ both }}', '{"x": true}', 'false'],
])('%s with a = %s renders as %s', (source, cell, expected) => {
  expect(renderTemplate(source, `{"a": ${cell}}`)).toBe(expected);
});

test.each([
  ['{% if a > 100 %}{% endif %}', '"$1,200"', 'not a plain number'],
  ['{% if a > 0 %}{% endif %}', '[1200]', '(items | size) > 0'],
  ['{{ a | plus: 1 }}', '"1,200"', 'not a number'],
  ['{{ a | divided_by: 0 }}', '1200', 'no finite result'],
  ['{{ a.size }}', '{"x": 1200}', 'item | size'],
  ['{% if a.size > 9 %}{% endif %}', '{"x": 1200}', 'item | size'],
])('%s with a = %s fails its row without quoting the cell', (source, cell, cause) => {
  const render = () => renderTemplate(source, `{"a": ${cell}}`);
  expect(render).toThrow(
    expect.objectContaining({ reason: 'TemplateFailed', message: expect.stringContaining(cause) }),
  );
  expect(render).not.toThrow('200');
});

test.each([
  ['{{ text or "none" }}', '| default: "none"'],
  ['{{ (nickname or name) | upcase }}', '| default: "none"'],
  ['{{ a and b }}', '| default: "none"'],
  ['{% echo a or b %}', '| default: "none"'],
  ['{{ a || b }}', 'a or b'],
  ['{{ a ?? b }}', '| default: "none"'],
  ['{% if a && b %}{% endif %}', 'a and b'],
  ['{% if a AND b %}{% endif %}', 'a and b'],
  ['{% if !a %}{% endif %}', 'not x'],
  ['{% if a and b or c %}{% endif %}', '(a and b) or c'],
  ['{% if x %}{% elsif (a and b or c) %}{% endif %}', '(a and b) or c'],
  ['{% if "x" in text %}{% endif %}', 'items contains x'],
  ['{% if x not in items %}{% endif %}', 'not (items contains x)'],
  ['{% if x not contains y %}{% endif %}', 'not (text contains x)'],
  ['{% if x in ["a", "b"] %}{% endif %}', 'x == "a" or x == "b"'],
  ['{% if ["a", "b"] contains x %}{% endif %}', 'x == "a" or x == "b"'],
  ['{% if x == [] %}{% endif %}', 'no list literals'],
  ['{% if x is none %}{% endif %}', 'x == nil'],
  ['{% unless x is not defined %}{% endunless %}', 'x != nil'],
  ['{% if x == None %}{% endif %}', 'Write nil'],
  ['{% if x != True %}{% endif %}', 'Write true'],
  ['{{ x | default: False }}', 'Write false'],
  ['{% if x = 1 %}{% endif %}', '== or !='],
  ['{% if x === 1 %}{% endif %}', '== or !='],
  ['{% if x <> 1 %}{% endif %}', '== or !='],
  ['{% if 1 < x < 5 %}{% endif %}', '1 < x and x < 5'],
  ['{% if x: %}{% endif %}', 'does not end with ":"'],
  ['{% if a == b | downcase %}{% endif %}', 'a == (b | downcase)'],
  ['{% if items | size > 0 %}{% endif %}', '(items | size) > 0'],
  ['{% if {{ x }} == 1 %}{% endif %}', 'without braces'],
  ['{% if id == 12345678901234567890 %}{% endif %}', 'Put it in quotes'],
  ['{{ a ~ b }}', 'append: b'],
  ['{{ a + 1 }}', 'plus: b'],
  ['{{ a +1 }}', 'plus: b'],
  ['{{ a - 1 }}', 'minus'],
  ['{{ a -1 }}', 'minus'],
  ['{{ -a }}', 'minus'],
  ['{% if i % 2 == 0 %}{% endif %}', 'modulo'],
  ['{{ "y" if a else "n" }}', '{% if condition %}a{% else %}'],
  ['{{ a ? "y" : "n" }}', '{% if condition %}a{% else %}'],
  ['{{ text | upper }}', 'upcase'],
  ['{{ (text | length) }}', '| size'],
  ['{{ text | default("x") }}', 'default: "unknown"'],
  ['{{ text | truncate(5) }}', 'truncate: 100'],
  ['{{ text | truncate: length=5 }}', 'truncate: 100'],
  ['{{ text.upper() }}', 'upcase'],
  ['{{ ", ".join(tags) }}', 'join: ", "'],
  ['{% if len(text) > 3 %}{% endif %}', '| size'],
  ['{{ (text | split: " ").size }}', 'split: " " | size'],
  ['{{ text[:100] }}', 'slice: 0, 100'],
  ['{{ items[1:3] }}', 'slice: 0, 100'],
  ['{{ items[i + 1] }}', 'plus: b'],
  ['{{ a, b }}', 'one value'],
  ['{{ f"{a}" }}', 'append'],
  ['Reply {{"label": "x"}}', 'single braces'],
  ['{{{ text }}}', 'without braces'],
  ['{{#if a}}', '{% if x %}'],
  ['{% if a %}{% elif b %}{% endif %}', 'elsif'],
  ['{% unless a %}{% else if b %}{% endunless %}', 'elsif'],
  ['{% set x = 1 %}', 'assign'],
  ['{% assign x = a b %}', '["a b"]'],
  ['{% for x in xs %}{{ loop.index }}{% endfor %}', 'forloop.index'],
  ['{% for x in xs %}{% if not loop.last %},{% endif %}{% endfor %}', 'forloop.last'],
  ['{% for x in xs %}{% break if x %}{% endfor %}', '{% if condition %}{% break %}'],
  ['{% for x in xs if x %}{% endfor %}', 'inside the loop'],
  ['{% for x in xs | reverse %}{% endfor %}', '(items | sort)'],
  ['{% for x in xs limit=2 %}{% endfor %}', 'limit:'],
  ['{% for x in xs[:2] %}{% endfor %}', 'slice'],
  ['{% for i in range(3) %}{% endfor %}', '(0..9)'],
  ['{% for k, v in o.items() %}{% endfor %}', 'pair[0]'],
  ['{% for i, x in enumerate(xs) %}{% endfor %}', 'forloop.index0'],
  ['{% case a %}{% when b c %}{% endcase %}', '["b c"]'],
  ['{% liquid\n  echo a or b\n%}', 'line 2'],
  ['{{ xs | where_exp: "x", "x.a in b" }}', 'items contains x'],
  ['{# note #}', '{% comment %}'],
  ['{# {{ old }} #}', '{% comment %}'],
  ['{{ Customer Comment }}', '{{ ["Customer Comment"] }}'],
  ['{{ 2024 total }}', '{{ ["2024 total"] }}'],
  ['{% for r in rows %}{{ r.First name }}{% endfor %}', '{{ r["First name"] }}'],
  ['{{ Price ($) }}', '["First name"]'],
  ['{{ contains }}', '{{ ["contains"] }}'],
  ['{{ not }}', '{{ ["not"] }}'],
])('%s is rejected with the spelling %s', (source, spelling) => {
  expect(() => new Prompt(source, 'prompt')).toThrow(
    expect.objectContaining({ reason: 'InvalidTemplate', message: expect.stringContaining(spelling) }),
  );
});

test('a condition is checked like a tag, and its message quotes no text of the template', () => {
  expect(() => new Condition('"secret" in output', 'assertion')).toThrow(/^assertion, line 1: (?!.*secret)/);
});

const ROW = { a: 'x', n: 2, xs: [3, 1, 2], o: { k: 'v', 'a b': 1 }, in: 'i', 'first-name': 'A', größe: 'L' };

test.each([
  ['Reply {"a": {"b": [1]}} {#anchor} ${#xs[@]}', 'Reply {"a": {"b": [1]}} {#anchor} ${#xs[@]}'],
  ['{% raw %}{{ a or b }} {# c #} {% elif %}{% endraw %}', '{{ a or b }} {# c #} {% elif %}'],
  ['{% comment %}{{ a + b }}{% set %}{% endcomment %}{% # a + b %}', ''],
  ['{{- a -}} {{ in }} {{ first-name }} {{ größe }} {{ .a }}', 'xi A L x'],
  ['{{ "{{" }} {{ "a or b (not c)" }} {{ "{{ a }}" }}', '{{ a or b (not c) {{ a }}'],
  ['{{ n > 1 }} {{ n > 1 and a == "y" }} {{ not a }}', 'true false false'],
  ['{{ o["a b"] }} {{ o.k }} {{ xs[-1] }} {{ xs[n] }} {{ xs.first }} {{ xs.size }}', '1 v 2 2 3 3'],
  ['{{ false | default: 1, allow_false: true }} {{ a | replace: "x", "y" | upcase }}', 'false Y'],
  ['{% for x in xs reversed limit: 2, offset:1 %}{{ x }}{% cycle "g": "a", "b" %}{% endfor %}', '2a1b'],
  ['{% for i in (1..n) %}{{ forloop.index }}{% else %}-{% endfor %}', '12'],
  ['{% for x in (xs | sort) %}{{ x }}{% endfor %}', '123'],
  ['{% case n %}{% when 1, 2 %}a{% when 3 or 4 %}b{% else %}c{% endcase %}', 'a'],
  ['{% capture c %}{{ a }}{% endcapture %}{% assign d = c | upcase %}{{ d }}', 'X'],
  ['{% liquid\n  if (not a) or n == 2\n    echo a\n  endif\n%}', 'x'],
])('%s renders as %s', (source, expected) => {
  expect(new Prompt(source, 'prompt').render(ROW)).toBe(expected);
});

const COLUMNS = ['text', 'note', 'meta', 'First Name', 'user.name', 'blank', '2024', 'rows'];

function checkTemplate(source, condition = 'text contains output.quote') {
  const templates = { prompts: [new Prompt(source, 'prompt')], conditions: [new Condition(condition, 'assertion')] };
  checkColumnReferences(templates, COLUMNS, COLUMNS);
}

test.each([
  ['Classify: {text}', '{{ text }}'],
  ['Classify: { Text }', '{{ text }}'],
  ['Classify: $text', '{{ text }}'],
  ...['${text}', '%(text)s', '{text!r}', '{text:>10}', '{text[:100]}', '{text.strip()}', '{len(text)}'].map((field) => [
    `{{ note }} ${field}`,
    '{{ text',
  ]),
  ['{{ note }} {row["text"]}', '{{ text }}'],
  ['{{ note }} {First Name}', '{{ ["First Name"] }}'],
  ['{{ meta.year }} {meta.author}', '{{ meta.author }}'],
  ['{% if note %}Note: {note}{% endif %}', '{{ note }}'],
  ['{% for r in rows %}{r.text}{% endfor %}', '{{ r.text }}'],
  ['{{ blank }}', '{{ ["blank"] }}'],
  ['{{ 2024 }}', '{{ ["2024"] }}'],
  ['{{ "First Name" }}', '{{ ["First Name"] }}'],
  ['{{ first_name }}', '{{ ["First Name"] }}'],
  ['{{ user.name }}', '{{ ["user.name"] }}'],
  ['{% for r in rows %}{{ r.user.name }}{% endfor %}', '{{ r["user.name"] }}'],
  ['{{ row.text }}', '{{ text }}'],
  ['{% if note == "{{ text }}" %}{% endif %}', 'without quotes and braces'],
  ['{{ note | append: "{{ text }}" }}', 'without quotes and braces'],
  ['{{ text-1 }}', 'minus'],
  ['{% if True %}{% endif %}', 'Write true'],
])('%s is rejected with the spelling %s', (source, spelling) => {
  expect(() => checkTemplate(source)).toThrow(
    expect.objectContaining({ reason: 'InvalidTemplate', message: expect.stringContaining(spelling) }),
  );
});

test('a condition is checked too', () => {
  expect(() => checkTemplate('{{ text }}', 'output == user.name')).toThrow(/^assertion: .*\["user.name"\]/);
});

test.each([
  '{{ text }} Reply as {"note": "..."}, {note: string}, {"meta": {"text": 1}} or {label}.',
  '{{ text | replace: "{{ note }}", note }} {% if text contains "{{ other }}" %}{% endif %}',
  '{{ text }} Repeat {text} in \\boxed{note} for $note.',
  '{{ text }} {% raw %}{note}{% endraw %} {% comment %}{note}{% endcomment %}',
  '{{ ["blank"] }} {{ ["user.name"] }} {{ ["2024"] }} {% if note == 2024 or note == "text" %}{% endif %}',
])('%s is accepted', (source) => {
  expect(() => checkTemplate(source)).not.toThrow();
});
