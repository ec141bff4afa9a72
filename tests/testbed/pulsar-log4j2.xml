<Configuration status="error">
  <Appenders>
    <Console name="output">
      <PatternLayout pattern="%d{HH:mm:ss.SSS} %p %c{1} %m%n%ex{3}"/>
    </Console>
  </Appenders>
  <Loggers>
    <Root level="warn">
      <AppenderRef ref="output"/>
    </Root>
  </Loggers>
</Configuration>
